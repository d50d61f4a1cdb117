//! The check that every output passes before anything is written, and the opening of logs.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::sys::file_lock::{self, Use};

/// The name of standard output.
pub const STDOUT: &str = "-";

#[derive(Debug, thiserror::Error)]
#[error("cannot write {path:?}: {problem}")]
pub struct Error {
    path: PathBuf,
    problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is in use as {0}, and would be damaged; write to another path")]
    InUse(Use),
    #[error("it is the file behind /dev/{0}, and would be damaged; write to another path")]
    LoopBacking(String),
    #[error("it is a block device, whose contents would be damaged; write to a file")]
    BlockDevice,
    #[error("there is no telling whether it is in use: {0}; remove it, or write to another path")]
    Unknown(io::Error),
    #[error("it is not a regular file; name one")]
    NotRegular,
    #[error("it exists; name another file, or add --force to replace it")]
    Exists,
    #[error("cannot create a file in {0:?}: {1}")]
    Folder(PathBuf, ErrorKind),
    #[error("there is no folder {0:?}; create it first")]
    NoFolder(PathBuf),
}

/// Names `path` in whatever goes wrong in `work`.
pub fn with_path<T>(path: &Path, work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Error> {
    work().map_err(|problem| Error {
        path: path.into(),
        problem,
    })
}

/// Fails if a write to `path` would harm a file in any use but the `allowed` one. Returns what is
/// there now, if anything.
pub fn check(path: &Path, allowed: Option<Use>) -> Result<Option<Metadata>, Problem> {
    let found = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        found => found?,
    };
    // Opening a FIFO or a device has effects of its own.
    if is_regular(&found)? {
        // Opening for writing comes second, as it breaks a restored VM's lease on its snapshot.
        let open = |write: bool| {
            let mut options = File::options();
            options.read(!write).append(write);
            options.custom_flags(libc::O_NONBLOCK).open(path)
        };
        let file = open(false).or_else(|_| open(true));
        check_unused(&file.map_err(Problem::Unknown)?, allowed)?;
    }
    Ok(Some(found))
}

/// No block device is an output: it has many nodes, and shares its sectors with partitions and
/// stacked devices, so no lock would show all of its users.
fn is_regular(found: &Metadata) -> Result<bool, Problem> {
    match found.file_type() {
        kind if kind.is_block_device() => Err(Problem::BlockDevice),
        kind => Ok(kind.is_file()),
    }
}

fn check_unused(file: &File, allowed: Option<Use>) -> Result<(), Problem> {
    let found = file.metadata()?;
    match file_lock::other_use(file, allowed) {
        Ok(Some(purpose)) => Err(Problem::InUse(purpose)),
        _ if found.len() == 0 => Ok(()),
        Ok(None) => loop_device(&found).map_or(Ok(()), |name| Err(Problem::LoopBacking(name))),
        Err(error) => Err(Problem::Unknown(error)),
    }
}

/// A VM whose disk is a loop device locks the device's node, and not the file behind it.
fn loop_device(file: &Metadata) -> Option<String> {
    fs::read_dir("/sys/block").ok()?.find_map(|device| {
        let device = device.ok()?;
        let backing = backing_file(&device.path())?.metadata().ok()?;
        is_same(&backing, file).then(|| device.file_name().display().to_string())
    })
}

/// The file behind the loop device that has this folder in sysfs.
fn backing_file(device: &Path) -> Option<PathBuf> {
    let line = fs::read_to_string(device.join("loop/backing_file")).ok()?;
    Some(line.strip_suffix('\n')?.into())
}

/// Whether a block device is a loop device over a VM's log, or a partition of one.
pub fn is_backed_by_log(device: &Metadata) -> bool {
    let (major, minor) = (libc::major(device.rdev()), libc::minor(device.rdev()));
    let folder = PathBuf::from(format!("/sys/dev/block/{major}:{minor}"));
    let backing = backing_file(&folder).or_else(|| backing_file(&folder.join("..")));
    let purpose = |path| file_lock::other_use(&File::open(path).ok()?, None).ok()?;
    backing.and_then(purpose) == Some(Use::Log)
}

fn is_same(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// Our standard output or error, if `path` names it.
pub fn standard_stream(path: &Path) -> Option<BorrowedFd<'static>> {
    match path.to_str()? {
        STDOUT | "/dev/stdout" | "/dev/fd/1" | "/proc/self/fd/1" => Some(rustix::stdio::stdout()),
        "/dev/stderr" | "/dev/fd/2" | "/proc/self/fd/2" => Some(rustix::stdio::stderr()),
        _ => None,
    }
}

/// Opens a log, a pipe or a device to add to it. Logs may share a file, and while one is open no
/// VM attaches that file as a disk.
pub fn append(path: &Path) -> Result<File, Error> {
    with_path(path, || {
        let file = match standard_stream(path) {
            // A copy shares its offset, so that neither overwrites the other. It also serves for a
            // socket, which cannot be opened.
            Some(stream) => stream.try_clone_to_owned()?.into(),
            None => {
                check(path, Some(Use::Log))?;
                File::options().append(true).create(true).open(path)?
            }
        };
        if is_regular(&file.metadata()?)? {
            // Locking comes first, so that a VM that starts now is either seen or refused.
            file_lock::lock_log(&file);
            check_unused(&file, Some(Use::Log))?;
        }
        Ok(file)
    })
}
