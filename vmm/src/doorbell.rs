//! How other threads get a hart's attention without losing a wake-up or sending needless ones.
//!
//! A ringer first publishes its work, then rings. The hart takes the reasons, then looks for work.
//! Only the ring that finds the bell silent has to interrupt the hart: any later one is answered
//! by the same take.

// Through `sync`, so that `tests/wake_up.rs` can put this file on a model checker's atomics.
use crate::sync::atomic::{AtomicU8, AtomicU32, Ordering};

/// Why a hart is wanted.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Reason {
    /// An event may be ready for it.
    Event = 1 << 0,
    /// A request is in its queue.
    Request = 1 << 1,
    /// Another hart waits to know whether it has stopped.
    RollCall = 1 << 2,
}

/// The reasons that have come since the last take.
#[derive(Clone, Copy, Debug)]
pub struct Reasons(u32);

impl Reasons {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, reason: Reason) -> bool {
        self.0 & reason as u32 != 0
    }
}

#[derive(Debug, Default)]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    /// Calls `interrupt` unless an earlier ring has seen to that. An interrupt must set the flag
    /// that [`Doorbell::take`] clears, and end the hart's current wait.
    pub fn ring(&self, reason: Reason, interrupt: impl FnOnce()) {
        if self.0.fetch_or(reason as u32, Ordering::SeqCst) == 0 {
            interrupt();
        }
    }

    /// The hart may wait only after this has come back empty, and not while `interrupted` is set.
    pub fn take(&self, interrupted: &AtomicU8) -> Reasons {
        // In the other order, this would erase the interrupt of a ring that came between the two.
        interrupted.store(0, Ordering::SeqCst);
        Reasons(self.0.swap(0, Ordering::SeqCst))
    }
}
