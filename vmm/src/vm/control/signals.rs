//! The signals that ask us to end, turned into events of the loop so that the end is orderly.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::ptr::null_mut;
use std::rc::Rc;

use event_manager::MutEventSubscriber;
use vmm_sys_util::signal::create_sigset;

use crate::devices::watch;

const CAUGHT: [i32; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP];

pub struct Signals(File);

impl Signals {
    /// Call it before any thread starts, so that all of them inherit the mask.
    pub fn catch() -> io::Result<Self> {
        // `nohup` asks us to outlive the terminal.
        let wanted = CAUGHT
            .into_iter()
            .filter(|&signal| signal != libc::SIGHUP || !is_ignored(signal));
        let set = create_sigset(&Vec::from_iter(wanted))?;
        // SAFETY: the set is initialised, and no old one is asked for.
        let fd = unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, null_mut());
            libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the kernel has just made this descriptor for us.
        Ok(Self(unsafe { File::from_raw_fd(fd) }))
    }

    /// Gives the signals their usual effect again.
    pub fn release() {
        if let Ok(set) = create_sigset(&CAUGHT) {
            // SAFETY: the set is initialised, and no old one is asked for.
            unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, null_mut()) };
        }
    }

    /// Leaves the number of each signal that comes in `caught`.
    pub(super) fn subscriber(self, caught: Rc<Cell<Option<u8>>>) -> Box<dyn MutEventSubscriber> {
        watch(self.0.as_raw_fd(), move || {
            let mut info = [0; size_of::<libc::signalfd_siginfo>()];
            if (&self.0).read_exact(&mut info).is_ok() {
                // The number is the first member, and we are little-endian.
                caught.set(Some(info[0]));
            }
        })
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null_mut(), &raw mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
