//! The signals that ask us to end, turned into a wake-up of the loop so that the end is orderly.
//!
//! A signalfd would be simpler, but the kernel wakes whoever polls one for every signal that any
//! thread gets, and so for every event.

use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::vm::reports::Reports;

static CAUGHT: AtomicI32 = AtomicI32::new(0);
static EVENTFD: AtomicI32 = AtomicI32::new(-1);

/// When it is dropped, the signals have their former effect again.
pub struct Signals {
    former: [(i32, libc::sigaction); 3],
    _reports: Arc<Reports>,
}

impl Signals {
    /// Has the signals wake whoever watches `reports`.
    pub fn catch(reports: Arc<Reports>) -> Self {
        EVENTFD.store(reports.as_raw_fd(), Ordering::SeqCst);
        // SAFETY: all zeros is a valid `sigaction`, the pointers are to live ones, and the handler
        // is async-signal-safe. The calls cannot fail for these signals.
        let former = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP].map(|signal| unsafe {
            let (mut ours, mut former): (libc::sigaction, libc::sigaction) = (zeroed(), zeroed());
            (ours.sa_sigaction, ours.sa_flags) =
                (on_signal as *const () as usize, libc::SA_RESTART);
            libc::sigaction(signal, &raw const ours, &raw mut former);
            // `nohup` asks us to outlive the terminal.
            if signal == libc::SIGHUP && former.sa_sigaction == libc::SIG_IGN {
                libc::sigaction(signal, &raw const former, null_mut());
            }
            (signal, former)
        });
        Self {
            former,
            _reports: reports,
        }
    }

    /// The number of a signal that has come.
    pub fn caught(&self) -> Option<u8> {
        CAUGHT
            .load(Ordering::SeqCst)
            .try_into()
            .ok()
            .filter(|&number| number != 0)
    }
}

impl Drop for Signals {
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
