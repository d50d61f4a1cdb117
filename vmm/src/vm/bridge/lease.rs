//! How a VM learns that the bridge is in, and keeps it from being removed.
//!
//! Only root can see pinned programs, so the installer leaves an empty file that everyone can read.
//! Each VM holds a read lock on it. Removal takes a write lock, which needs write permission: no
//! user can lock another out.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::KEY;

pub(super) const FOLDER: &str = "/run/hartbreak-bridge";

/// The file that says that this build's programs are installed.
pub(super) fn path() -> PathBuf {
    Path::new(FOLDER).join(format!("{KEY:016x}"))
}

#[derive(Debug)]
pub struct Lease {
    _file: File,
}

impl Lease {
    /// `None` if the bridge is not installed.
    pub fn take() -> Option<Self> {
        let file = File::open(path()).ok()?;
        // A file with no name was removed between the open and the lock.
        let held = try_lock(&file, libc::F_RDLCK).ok()? && file.metadata().ok()?.nlink() > 0;
        held.then_some(Self { _file: file })
    }
}

/// Locks the whole file until it is closed. Tells whether it could.
pub(super) fn try_lock(file: &File, kind: i32) -> io::Result<bool> {
    let l_type = kind.try_into().map_err(io::Error::other)?;
    let lock = libc::flock {
        l_type,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: the kernel reads one `flock`.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const lock) } == 0 {
        return Ok(true);
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        error => Err(error),
    }
}
