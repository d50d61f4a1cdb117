//! For a program whose streams are not the harness's pipes.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::{Child, ExitStatus};

use crate::eventually;

/// A running program. Dropping it kills it.
pub struct Direct(pub Child);

impl Direct {
    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually("it ends", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for Direct {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The user's end of a new terminal, and the program's. No child inherits either unasked.
pub fn terminal() -> (File, File) {
    let outer = File::options().read(true).write(true).open("/dev/ptmx");
    let outer = outer.unwrap();
    let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
    // SAFETY: both calls take only numbers, and the descriptor that comes back is new.
    let inner = unsafe {
        libc::unlockpt(outer.as_raw_fd());
        File::from_raw_fd(libc::ioctl(outer.as_raw_fd(), libc::TIOCGPTPEER, flags))
    };
    (outer, inner)
}
