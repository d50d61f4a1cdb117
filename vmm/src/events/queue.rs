//! What vCPUs and devices tell the main thread.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vsbi::sse::{Outcome, Ticket};

use crate::sys::sync::lock;

#[derive(Clone, Debug)]
pub enum VmEvent {
    PowerOff {
        failure: bool,
    },
    Reboot,
    /// A hart cannot go on, for this reason.
    Fault(String),
    /// The user typed the console's escape sequence.
    Quit,
    /// A hart was found to have stopped or started.
    Hsm {
        hart: usize,
        stopped: bool,
    },
    /// The thread that wrote a snapshot or a dump has ended.
    Written,
    /// The disk writes that a reset had overtaken have ended.
    Drained,
    /// An occurrence of an event that somebody waits for is over.
    Ended(Ticket, Outcome),
    /// For whoever has set breakpoints, unless a new epoch has begun since.
    Debug {
        hart: usize,
        epoch: u64,
        event: DebugEvent,
    },
    /// The VM has just been reset. Only jobs and gdb hear this, before the guest runs again.
    Reset,
}

/// What a vCPU tells a debugging session.
#[derive(Clone, Debug)]
pub enum DebugEvent {
    /// It is held before the instruction at a breakpoint.
    Hit { pc: u64, physical: u64 },
    /// The handler that it was to watch has completed, and left these registers changed.
    Returned(Vec<String>),
}

impl VmEvent {
    /// Whether the hart that sent it has halted, and the guest's boot is over.
    pub fn halts(&self) -> bool {
        matches!(self, Self::PowerOff { .. } | Self::Reboot | Self::Fault(_))
    }
}

/// The backlog at which harts wait. Many harts can end handlers faster than one thread hears of it.
const FULL: usize = 1024;

/// A queue whose descriptor signals when it stops being empty.
#[derive(Debug)]
pub struct EventQueue {
    queue: Mutex<VecDeque<VmEvent>>,
    ready: EventFd,
    full: AtomicBool,
    /// There is a control socket, on which somebody may be listening.
    watched: bool,
}

impl EventQueue {
    pub fn new(watched: bool) -> io::Result<Self> {
        Ok(Self {
            queue: Mutex::default(),
            ready: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            full: AtomicBool::new(false),
            watched,
        })
    }

    pub fn send(&self, event: VmEvent) {
        let mut queue = lock(&self.queue);
        queue.push_back(event);
        let first = queue.len() == 1;
        if queue.len() >= FULL {
            self.full.store(true, Ordering::SeqCst);
        }
        drop(queue);
        if first {
            self.wake();
        }
    }

    /// Makes the descriptor signal again.
    pub fn wake(&self) {
        // This fails only if the count would overflow, and then it is readable anyway.
        let _ = self.ready.write(1);
    }

    /// For events that only the control socket passes on.
    pub fn send_if_watched(&self, event: VmEvent) {
        if self.watched {
            self.send(event);
        }
    }

    /// Whether harts must keep out of the guest until they are unparked.
    pub fn is_full(&self) -> bool {
        self.full.load(Ordering::SeqCst)
    }

    /// Whether a full queue has room again. Call it after taking events, and then unpark the harts.
    pub fn reopen(&self) -> bool {
        self.is_full() && self.waiting() < FULL && self.full.swap(false, Ordering::SeqCst)
    }

    /// How many events are waiting.
    pub fn waiting(&self) -> usize {
        lock(&self.queue).len()
    }

    pub fn next(&self) -> Option<VmEvent> {
        lock(&self.queue).pop_front()
    }

    pub fn discard_halts(&self) {
        lock(&self.queue).retain(|event| !event.halts());
    }
}

impl AsRawFd for EventQueue {
    fn as_raw_fd(&self) -> RawFd {
        self.ready.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backlog_holds_the_harts_until_it_is_taken() {
        let queue = EventQueue::new(true).unwrap();
        for _ in 0..FULL {
            assert!(!queue.is_full() && !queue.reopen());
            queue.send(VmEvent::Written);
        }
        assert!(queue.is_full() && !queue.reopen());
        assert_eq!(std::iter::from_fn(|| queue.next()).count(), FULL);
        assert!(queue.reopen() && !queue.is_full());
    }
}
