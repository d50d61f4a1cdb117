//! Files that appear whole or not at all.

use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat, linkat};
use tempfile::{Builder, TempPath};

use crate::sys::file_lock::Use;
use crate::sys::output_file::{self, Error, Problem, with_path};

const PREFIX: &str = ".hartbreak-";

/// What may happen to a file that has the name already.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replace {
    Never,
    IfUnused,
    /// A snapshot may also succeed one that VMs were restored from. They keep the old file.
    AlsoSnapshot,
}

impl Replace {
    fn check(self, path: &Path) -> Result<Option<Metadata>, Problem> {
        let allowed = (self != Self::IfUnused).then_some(Use::Snapshot);
        match output_file::check(path, allowed)? {
            Some(old) if !is_replaceable(&old) => Err(Problem::NotRegular),
            Some(_) if self == Self::Never => Err(Problem::Exists),
            old => Ok(old),
        }
    }
}

pub struct NewFile {
    pub file: File,
    path: PathBuf,
    replace: Replace,
    /// Its name so far, where the file system cannot do without one. A file with none leaves
    /// nothing behind, however the process ends.
    draft: Option<TempPath>,
}

impl NewFile {
    /// One that only its owner can read.
    pub fn create(path: &Path, replace: Replace) -> Result<Self, Error> {
        with_path(path, || {
            replace.check(path)?;
            Self::with_mode(path, replace, 0o600)
        })
    }

    /// One that differs only in its contents from a file written in place.
    fn like_old(path: &Path) -> Result<Self, Problem> {
        let old = Replace::IfUnused.check(path)?;
        let new = Self::with_mode(path, Replace::IfUnused, 0o666)?;
        if let Some(old) = old {
            accessat(CWD, path, Access::WRITE_OK, AtFlags::empty()).map_err(io::Error::from)?;
            // Only root can give a file away, and some file systems have neither owners nor modes.
            let _ = fchown(&new.file, Some(old.uid()), Some(old.gid()));
            let _ = (new.file).set_permissions(Permissions::from_mode(old.mode() & 0o777));
        }
        Ok(new)
    }

    fn with_mode(path: &Path, replace: Replace, mode: u32) -> Result<Self, Problem> {
        // Replacing a link would leave the file that it names as it was. Linux follows 40 at most.
        let follow = |link: &PathBuf| Some(folder(link).join(link.read_link().ok()?));
        let links = std::iter::successors(Some(path.to_owned()), follow);
        let path = links.take(41).last().unwrap_or_default();
        let folder = folder(&path);
        let mut options = File::options();
        let options = options.write(true).mode(mode).custom_flags(libc::O_TMPFILE);
        let opened = options.open(folder).map(|file| (file, None)).or_else(|_| {
            let (file, draft) = Builder::new()
                .prefix(PREFIX)
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(folder)?
                .into_parts();
            io::Result::Ok((file, Some(draft)))
        });
        let (file, draft) = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => Problem::NoFolder(folder.into()),
            kind => Problem::Folder(folder.into(), kind),
        })?;
        Ok(Self {
            file,
            path,
            replace,
            draft,
        })
    }

    /// Makes the contents durable, and then gives them the name.
    pub fn commit(self) -> Result<(), Error> {
        with_path(&self.path.clone(), || {
            self.file.sync_all()?;
            // A VM may have taken the old file while the new one was being written.
            self.replace.check(&self.path)?;
            self.rename().map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => Problem::Exists,
                _ => error.into(),
            })
        })
    }

    fn rename(self) -> io::Result<()> {
        let folder = folder(&self.path);
        let link = |name: &Path| link(&self.file, name);
        match (self.draft, self.replace != Replace::Never) {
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

/// An output that is written in one piece: a profile or a device tree.
pub enum WholeOutput {
    File(PathBuf),
    /// Standard output or error.
    Standard(PathBuf, File),
    /// A pipe, a device or a file with no name, none of which can be replaced. It is opened last,
    /// as a FIFO waits for its reader.
    InPlace(PathBuf),
}

impl WholeOutput {
    /// Fails if the output cannot be written, and leaves it as it is.
    pub fn prepare(path: &Path) -> Result<Self, Error> {
        if output_file::standard_stream(path).is_some() {
            return Ok(Self::Standard(path.into(), output_file::append(path)?));
        }
        with_path(path, || match output_file::check(path, None)? {
            Some(old) if !old.is_dir() && !is_replaceable(&old) => Ok(Self::InPlace(path.into())),
            // Only a trial: a draft with a name would outlive a profile that is killed.
            _ => NewFile::like_old(path).map(|_| Self::File(path.into())),
        })
    }

    pub fn write(self, bytes: &[u8]) -> Result<(), Error> {
        let write = |path: &Path, mut file: &File| with_path(path, || Ok(file.write_all(bytes)?));
        match self {
            Self::File(path) => {
                let new = with_path(&path, || NewFile::like_old(&path))?;
                write(&path, &new.file)?;
                new.commit()
            }
            Self::Standard(path, stream) => write(&path, &stream),
            Self::InPlace(path) => {
                let stream = output_file::append(&path)?;
                // Only a regular file has a length.
                let _ = stream.set_len(0);
                write(&path, &stream)
            }
        }
    }
}

/// `/proc/self/fd` can lead to a file that has no name.
fn is_replaceable(old: &Metadata) -> bool {
    old.is_file() && old.nlink() > 0
}

fn folder(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Names a file that has no name, unless the name is taken.
fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = format!("/proc/self/fd/{}", file.as_raw_fd());
    Ok(linkat(CWD, from, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn draft(path: &Path, replace: Replace, text: &str) -> NewFile {
        let mut new = NewFile::create(path, replace).unwrap();
        new.file.write_all(text.as_bytes()).unwrap();
        new
    }

    #[test]
    fn a_file_is_replaced_only_on_request_and_only_when_whole() {
        let dir = tempfile::tempdir().unwrap();
        let (path, link) = (dir.path().join("file"), dir.path().join("link"));
        let late = draft(&path, Replace::Never, "late");
        draft(&path, Replace::Never, "first").commit().unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        assert!(late.commit().unwrap_err().to_string().contains("--force"));
        assert!(NewFile::create(&path, Replace::Never).is_err());
        drop(draft(&path, Replace::IfUnused, "unfinished"));
        assert_eq!(fs::read(&path).unwrap(), b"first");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);

        symlink(&path, &link).unwrap();
        draft(&link, Replace::IfUnused, "second").commit().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"second");
        assert!(link.is_symlink());
    }

    #[test]
    fn what_is_no_file_is_never_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let error = NewFile::create(dir.path(), Replace::IfUnused)
            .err()
            .unwrap();
        assert!(error.to_string().contains("not a regular file"));
    }
}
