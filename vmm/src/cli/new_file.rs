//! A file that appears whole or not at all, and that only its owner can read.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

use super::Result;

const PREFIX: &str = ".hartbreak-";

pub struct NewFile {
    pub file: File,
    path: PathBuf,
    replace: bool,
    /// Its name so far, where the file system cannot do without one. A file with none leaves
    /// nothing behind, however the process ends.
    draft: Option<TempPath>,
}

impl NewFile {
    pub fn create(path: &Path, replace: bool) -> Result<Self> {
        // Replacing a link would leave the file that it names as it was.
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        match path.symlink_metadata() {
            Ok(old) if !old.is_file() => {
                return Err(format!("{path:?} is not a regular file; name one to write").into());
            }
            Ok(_) if !replace => return Err(exists(path).into()),
            _ => {}
        }
        let folder = folder(path);
        let mut options = File::options();
        let options = options
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE);
        let opened = options.open(folder).map(|file| (file, None)).or_else(|_| {
            let (file, draft) = Builder::new()
                .prefix(PREFIX)
                .tempfile_in(folder)?
                .into_parts();
            io::Result::Ok((file, Some(draft)))
        });
        let (file, draft) = opened.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => format!("there is no folder {folder:?}; create it first"),
            kind => format!("cannot create a file in {folder:?}: {kind}"),
        })?;
        Ok(Self {
            file,
            path: path.clone(),
            replace,
            draft,
        })
    }

    /// Makes the contents durable, and then gives them the name.
    pub fn commit(self) -> Result {
        let path = self.path.clone();
        self.try_commit().map_err(|error| match error.kind() {
            ErrorKind::AlreadyExists => exists(&path).into(),
            _ => format!("cannot write {path:?}: {error}").into(),
        })
    }

    fn try_commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let folder = folder(&self.path);
        let link = |name: &Path| link(&self.file, name);
        match (self.draft, self.replace) {
            (None, false) => link(&self.path)?,
            (None, true) => (Builder::new().prefix(PREFIX).make_in(folder, link)?)
                .persist(&self.path)
                .map_err(|failed| failed.error)?,
            (Some(draft), false) => draft.persist_noclobber(&self.path)?,
            (Some(draft), true) => draft.persist(&self.path)?,
        }
        // A folder that we may write to but not read cannot be synced, and the file is in place.
        File::open(folder).map_or(Ok(()), |folder| folder.sync_all())
    }
}

fn exists(path: &Path) -> String {
    format!("{path:?} exists; name another file, or add --force to replace it")
}

fn folder(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Names a file that has no name, unless the name is taken.
fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let to = CString::new(name.as_os_str().as_bytes())?;
    let (here, follow) = (libc::AT_FDCWD, libc::AT_SYMLINK_FOLLOW);
    // SAFETY: both strings are live and end in a zero.
    match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), follow) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn draft(path: &Path, replace: bool, text: &str) -> NewFile {
        let mut new = NewFile::create(path, replace).unwrap();
        new.file.write_all(text.as_bytes()).unwrap();
        new
    }

    #[test]
    fn a_file_is_replaced_only_on_request_and_only_when_whole() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link) = (dir.path().join("file"), dir.path().join("link"));
        let late = draft(&path, false, "late");
        draft(&path, false, "first").commit().unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        assert!(late.commit().unwrap_err().to_string().contains("--force"));
        assert!(NewFile::create(&path, false).is_err());
        drop(draft(&path, true, "unfinished"));
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);

        symlink(&path, &link).unwrap();
        draft(&link, true, "second").commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert!(link.is_symlink());
    }

    #[test]
    fn what_is_no_file_is_never_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let error = NewFile::create(dir.path(), true).err().unwrap();
        assert!(error.to_string().contains("not a regular file"));
    }
}
