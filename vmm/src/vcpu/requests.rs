//! How other threads get a vCPU's attention without losing a wake-up or sending needless kicks.
//!
//! A thread first publishes its work, then makes a request. The vCPU takes the requests, then looks
//! for work. Only the request that finds none pending has to kick: any later one is answered by the
//! same take.

// Through the parent, so that `tests/wake_up.rs` can put this file on a model checker's atomics.
use super::atomic::{AtomicU8, AtomicU32, Ordering};

/// Why a vCPU is wanted.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Request {
    /// An event may be ready for it.
    Event = 1 << 0,
    /// A closure is in its queue.
    Work = 1 << 1,
    /// Another hart waits to know whether it has stopped.
    HsmSync = 1 << 2,
}

/// The requests that have come since the last take.
#[derive(Clone, Copy, Debug)]
pub struct Pending(u32);

impl Pending {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn has(self, request: Request) -> bool {
        self.0 & request as u32 != 0
    }
}

#[derive(Debug, Default)]
pub struct Requests(AtomicU32);

impl Requests {
    /// Calls `interrupt` unless an earlier request has seen to that. An interrupt must set the flag
    /// that [`Requests::take`] clears, and end the vCPU's current wait.
    pub fn make(&self, request: Request, interrupt: impl FnOnce()) {
        if self.0.fetch_or(request as u32, Ordering::SeqCst) == 0 {
            interrupt();
        }
    }

    /// The vCPU may wait only after this has come back empty, and not while `interrupted` is set.
    pub fn take(&self, interrupted: &AtomicU8) -> Pending {
        // In the other order, this would erase the interrupt of a request that came between the two.
        interrupted.store(0, Ordering::SeqCst);
        Pending(self.0.swap(0, Ordering::SeqCst))
    }
}
