//! Read leases on a snapshot file, which keep any writer waiting and tell us of it by SIGIO.
//!
//! The kernel lets the writer in after `/proc/sys/fs/lease-break-time`, also while this process is
//! stopped. So each hart's thread has a lease of its own. The signal is then pending for that very
//! thread, whose handler runs before its next instruction, wherever the stop caught it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use libc::{SIGIO, c_int, c_void, siginfo_t};
use vmm_sys_util::signal::{block_signal, register_signal_handler, unblock_signal};

use crate::sys::signals::{request_immediate_exit, signal_this_thread};

/// File systems that only this kernel writes. On any other, a lease does not stop a writer that is
/// on another machine, or behind a FUSE server.
const LOCAL: [u32; 10] = [
    0xef53,      // ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0xf2f5_2010, // F2FS
    0x2fc1_2fc1, // ZFS
    0xca45_1a4e, // bcachefs
    0x0102_1994, // tmpfs
    0x794c_7630, // overlayfs
    0x7371_7368, // SquashFS
    0xe0f5_e1e2, // EROFS
];

static WANTED: AtomicBool = AtomicBool::new(false);
static EVENTFD: AtomicI32 = AtomicI32::new(-1);

/// Whether a writer has come. No hart may enter the guest until [`clear_wanted`].
pub fn is_wanted() -> bool {
    WANTED.load(Ordering::SeqCst)
}

pub fn clear_wanted() {
    WANTED.store(false, Ordering::SeqCst);
}

/// Has each writer wake whoever watches `eventfd`, which must stay open from now on.
pub fn catch_writers(eventfd: RawFd) -> io::Result<()> {
    EVENTFD.store(eventfd, Ordering::SeqCst);
    Ok(register_signal_handler(SIGIO, on_writer)?)
}

extern "C" fn on_writer(_: c_int, _: *mut siginfo_t, _: *mut c_void) {
    WANTED.store(true, Ordering::SeqCst);
    request_immediate_exit();
    // SAFETY: the call is async-signal-safe. It cannot fail, so it leaves `errno` alone.
    unsafe { libc::eventfd_write(EVENTFD.load(Ordering::SeqCst), 1) };
}

pub struct Lease(File);

impl Lease {
    /// Only the file's owner gets one, and only while nobody has the file open for writing. Call it
    /// before any thread starts: SIGIO stays blocked until [`Lease::attach`].
    pub fn take(path: &Path) -> Option<Self> {
        // It fails if the signal is blocked already.
        let _ = block_signal(SIGIO);
        let mut options = File::options();
        let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let lease = Self(file.ok()?);
        let system = rustix::fs::fstatfs(&lease.0).ok()?.f_type;
        let is_local = LOCAL.iter().any(|&local| i64::from(local) == system);
        (is_local && lease.fcntl(libc::F_SETLEASE, libc::F_RDLCK) == 0).then_some(lease)
    }

    pub fn covers(&self, file: &File) -> bool {
        let identity = |file: &File| file.metadata().ok().map(|file| (file.dev(), file.ino()));
        identity(&self.0).is_some_and(|ours| identity(file) == Some(ours))
    }

    /// Directs its signal at the calling thread. Call [`catch_writers`] first.
    pub fn attach(&self) -> io::Result<()> {
        signal_this_thread(&self.0)?;
        unblock_signal(SIGIO).map_err(|error| io::Error::other(error.to_string()))
    }

    /// Whether no writer has come so far.
    pub fn is_unchallenged(&self) -> bool {
        self.fcntl(libc::F_GETLEASE, 0) == libc::F_RDLCK
    }

    /// Tells whether it lasted until now. If not, a writer has been let in.
    pub fn release(&self) -> bool {
        self.fcntl(libc::F_SETLEASE, libc::F_UNLCK) == 0
    }

    fn fcntl(&self, command: c_int, argument: c_int) -> c_int {
        // SAFETY: the descriptor is open, and the lease commands take no pointer.
        unsafe { libc::fcntl(self.0.as_raw_fd(), command, argument) }
    }
}
