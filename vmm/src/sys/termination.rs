//! The signals that ask us to end, turned into a wake-up of the loop so that the end is orderly.
//!
//! A signalfd would be simpler, but the kernel wakes whoever polls one for every signal that any
//! thread gets, and so for every event.

use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use super::signals::set_action;

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static EVENTFD: AtomicI32 = AtomicI32::new(-1);

/// When it is dropped, the signals have their former effect again.
pub struct Termination {
    former: [(i32, libc::sigaction); 3],
    _eventfd: Arc<dyn AsRawFd>,
}

impl Termination {
    /// Has the signals wake whoever watches `eventfd`.
    pub fn catch(eventfd: Arc<dyn AsRawFd>) -> Self {
        EVENTFD.store(eventfd.as_raw_fd(), Ordering::SeqCst);
        let former = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP].map(|signal| {
            // `nohup` asks us to outlive the terminal.
            let is_nohup = |action| signal == libc::SIGHUP && action == libc::SIG_IGN;
            (signal, set_action(signal, on_signal, 0, is_nohup))
        });
        Self {
            former,
            _eventfd: eventfd,
        }
    }

    /// The number of a signal that has come.
    pub fn caught() -> Option<u8> {
        CAUGHT
            .load(Ordering::SeqCst)
            .try_into()
            .ok()
            .filter(|&number| number != 0)
    }
}

impl Drop for Termination {
    fn drop(&mut self) {
        for (signal, action) in &self.former {
            // SAFETY: the kernel gave us this action.
            unsafe { libc::sigaction(*signal, action, null_mut()) };
        }
    }
}

extern "C" fn on_signal(signal: i32) {
    CAUGHT.store(signal, Ordering::SeqCst);
    // SAFETY: the eventfd outlives the handler's installation. The write cannot fail, so it leaves
    // `errno` alone.
    unsafe { libc::eventfd_write(EVENTFD.load(Ordering::SeqCst), 1) };
}
