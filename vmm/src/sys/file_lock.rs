//! How every Hartbreak process tells the others what it uses a file for.
//!
//! Open file description locks belong to the inode, so they hold under any name, and they end with
//! their holder. They are advisory, so `cp` is not hindered. A disk locks the whole file, which
//! QEMU's image locking also sees. Every other use locks one byte far past the end of any file, and
//! so conflicts with a disk's lock, but not with another such use.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK, c_int, flock};

const INPUT: i64 = 1 << 62;
const SNAPSHOT: i64 = INPUT + 1;
/// A log is open only for writing, and can take no shared lock. So each gets a byte of its own.
const LOGS: std::ops::Range<i64> = INPUT + 2..INPUT + 4096;

/// What a file is in use as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Use {
    #[error("a disk (or locked by another program)")]
    Disk,
    #[error("a kernel, initrd or symbol file")]
    Input,
    #[error("the snapshot that a VM is restored from")]
    Snapshot,
    #[error("the log of a running VM")]
    Log,
}

/// A length of 0 reaches past every byte.
fn fcntl(file: &File, command: c_int, kind: c_int, start: i64, len: i64) -> io::Result<flock> {
    let mut lock = flock {
        l_type: kind.try_into().unwrap_or_default(),
        l_whence: 0,
        l_start: start,
        l_len: len,
        l_pid: 0,
    };
    // SAFETY: the pointer is to a live `flock`, which is what both of our commands take.
    super::check(unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) }).map(|()| lock)
}

fn try_lock(file: &File, kind: c_int, start: i64, len: i64) -> io::Result<bool> {
    match fcntl(file, F_OFD_SETLK, kind, start, len).map_err(|error| (error.kind(), error)) {
        Ok(_) => Ok(true),
        Err((ErrorKind::WouldBlock | ErrorKind::PermissionDenied, _)) => Ok(false),
        Err((_, error)) => Err(error),
    }
}

/// Locks a whole file, such as a disk, until it is closed. Tells whether the lock was had.
pub fn lock_whole(file: &File, shared: bool) -> io::Result<bool> {
    try_lock(file, if shared { F_RDLCK } else { F_WRLCK }, 0, 0)
}

/// Marks a kernel, an initrd or a symbol file. A file that cannot be marked can still be read.
pub fn lock_input(file: &File) {
    let _ = try_lock(file, F_RDLCK, INPUT, 1);
}

/// The same for a snapshot that is being restored.
pub fn lock_snapshot(file: &File) {
    let _ = try_lock(file, F_RDLCK, SNAPSHOT, 1);
}

/// Marks a log. It fails if the file is a disk, which [`other_use`] then shows.
pub fn lock_log(file: &File) {
    LOGS.into_iter()
        .find(|&byte| try_lock(file, F_WRLCK, byte, 1).unwrap_or(true));
}

/// What any other open file, in this process or another, uses the file for, `allowed` apart.
pub fn other_use(file: &File, allowed: Option<Use>) -> io::Result<Option<Use>> {
    let ranges = [
        (Use::Disk, 0, INPUT),
        (Use::Input, INPUT, 1),
        (Use::Snapshot, SNAPSHOT, 1),
        (Use::Log, LOGS.start, 0),
    ];
    for (purpose, start, len) in ranges {
        if Some(purpose) != allowed
            && c_int::from(fcntl(file, F_OFD_GETLK, F_WRLCK, start, len)?.l_type) != F_UNLCK
        {
            return Ok(Some(purpose));
        }
    }
    Ok(None)
}
