//! The thread that moves a network device's frames.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;

use event_manager::{EventManager, SubscriberOps};
use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};

use super::{Net, RECEIVE, TRANSMIT};
use crate::devices::virtio::Slot;
use crate::sys::log;
use crate::sys::watch::watch;

const FAULTS: [libc::c_int; 6] = [SIGSYS, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP];

/// Serves `device` until the process ends.
pub fn spawn(device: Arc<Slot<Net>>) {
    let serve = move || -> event_manager::Result<()> {
        // SAFETY: all zeros is a valid value of both types, and the pointers are to those.
        unsafe {
            // Signals are for the main loop, but for this thread's own faults: a blocked one would
            // end the process without its handler, which names it and restores the terminal.
            let mut all = std::mem::zeroed();
            libc::sigfillset(&raw mut all);
            for fault in FAULTS {
                libc::sigdelset(&raw mut all, fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, std::ptr::null_mut());
            // On a CPU shared with a vCPU, a thread that preempts it at each notification moves
            // one frame per two switches. This one waits until the vCPU idles or its slice ends.
            libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed());
        }
        let mut events = EventManager::new_with_capacity(2)?;
        let sources = device.with(|net| {
            [
                (net.device.tap.as_raw_fd(), RECEIVE),
                (net.device.ioeventfd.as_raw_fd(), TRANSMIT),
            ]
        });
        for (fd, queue) in sources {
            let device = device.clone();
            events.add_subscriber(watch(fd, move || device.with(|net| net.serve(queue))));
        }
        loop {
            events.run()?;
        }
    };
    let report = |error: event_manager::Error| {
        log::warn(format_args!("a network device has stopped: {error}"))
    };
    let builder = thread::Builder::new().name("net".into());
    if let Err(error) = builder.spawn(move || serve().unwrap_or_else(report)) {
        log::warn(format_args!(
            "a network device cannot start its thread: {error}"
        ));
    }
}
