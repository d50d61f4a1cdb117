//! The kick: gets a vCPU's thread out of the guest, or out of its sleep.

use std::sync::OnceLock;
use std::sync::atomic::{Ordering, fence};
use std::thread::Thread;

use super::requests::{Request, Requests};
use crate::sys::signals::ThreadId;

#[derive(Default)]
pub struct Kicker {
    pub(super) requests: Requests,
    thread: OnceLock<(Thread, ThreadId)>,
}

impl Kicker {
    /// Makes the calling thread the vCPU's. It must look for requests after this.
    pub(super) fn attach(&self) {
        self.thread
            .get_or_init(|| (std::thread::current(), ThreadId::current()));
        // Pairs with the request, whose maker either finds the thread or is found by it.
        fence(Ordering::SeqCst);
    }

    pub fn thread_id(&self) -> i32 {
        self.thread.wait().1.tid
    }

    pub(super) fn kick(&self, request: Request) {
        self.requests.make(request, || {
            if let Some((thread, id)) = self.thread.get() {
                id.kick();
                thread.unpark();
            }
        });
    }

    /// Wakes a vCPU that is parked because a queue was full.
    pub fn unpark(&self) {
        self.thread.wait().0.unpark();
    }
}
