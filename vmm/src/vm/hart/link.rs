//! Other threads' handle on a hart.

use std::sync::{Mutex, OnceLock, mpsc};
use std::thread::Thread;

use super::{Hart, signals};
use crate::doorbell::{Doorbell, Reason};
use crate::sync::lock;

type Request = Box<dyn FnOnce(&mut Hart) + Send>;

/// What a request will return.
pub struct Reply<T>(mpsc::Receiver<T>);

impl<T> Reply<T> {
    pub fn wait(self) -> T {
        self.0
            .recv()
            .expect("a hart serves every request until the VM ends")
    }
}

#[derive(Default)]
pub struct Link {
    pub(super) doorbell: Doorbell,
    requests: Mutex<Vec<Request>>,
    thread: OnceLock<(Thread, signals::ThreadId)>,
}

impl Link {
    /// Makes the calling thread the hart's. It must look at the doorbell after this.
    pub(super) fn attach(&self) {
        self.thread
            .get_or_init(|| (std::thread::current(), signals::ThreadId::current()));
        // Pairs with the ring, so that a ringer either finds the thread or is found by it.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }

    pub fn thread_id(&self) -> i32 {
        self.thread.wait().1.tid
    }

    /// Gets the hart out of the guest, or out of its sleep.
    pub fn ring(&self, reason: Reason) {
        self.doorbell.ring(reason, || {
            if let Some((thread, id)) = self.thread.get() {
                id.kick();
                thread.unpark();
            }
        });
    }

    /// Wakes a hart that is parked because a queue was full.
    pub fn unpark(&self) {
        self.thread.wait().0.unpark();
    }

    /// Has the hart's thread run `request` between two of the guest's instructions, and knowing
    /// whether the hart is stopped. A hart never blocks for long, so neither does the reply.
    pub fn post<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Hart) -> T + Send + 'static,
    ) -> Reply<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        lock(&self.requests).push(Box::new(move |hart| drop(sender.send(request(hart)))));
        self.ring(Reason::Request);
        Reply(receiver)
    }

    pub(super) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut lock(&self.requests))
    }
}
