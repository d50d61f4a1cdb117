//! A virtio device behind its lock.

use std::sync::Mutex;

use super::{Device, Virtio};
use crate::sys::sync::lock;

pub struct Slot<D: ?Sized = dyn Device> {
    /// Held by whoever is next. A mutex alone is not fair: a device's thread that lets go and comes
    /// straight back, as it does under endless requests, is in again before a waiter has woken.
    next: Mutex<()>,
    virtio: Mutex<Virtio<D>>,
}

impl<D> Slot<D> {
    pub fn new(virtio: Virtio<D>) -> Self {
        Self {
            next: Mutex::new(()),
            virtio: Mutex::new(virtio),
        }
    }
}

impl<D: Device + ?Sized> Slot<D> {
    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&mut Virtio<D>) -> T) -> T {
        let next = lock(&self.next);
        let mut virtio = lock(&self.virtio);
        drop(next);
        let result = action(&mut virtio);
        // Woken any sooner, it might preempt us only to wait for the lock.
        let sleeper = virtio.device.thread_to_wake();
        drop(virtio);
        if let Some(thread) = sleeper {
            thread.unpark();
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::thread;

    use super::super::entropy::Entropy;
    use super::*;
    use crate::devices::interrupt::{Interrupt, Route};
    use crate::devices::tests::{Board, Raised, eventually};
    use crate::devices::virtio::mmio::MmioInterrupt;

    #[test]
    fn a_thread_that_comes_straight_back_lets_a_waiter_in_first() {
        let wire = Interrupt::new(Route::Aplic(Arc::new(Raised::default()), 1));
        let line = Arc::new(MmioInterrupt::new(0, wire));
        let slot = Slot::new(Entropy::attach(&(&Board::bare(false).memory).into(), line));
        let served = AtomicBool::new(false);
        thread::scope(|scope| {
            slot.with(|_| {
                scope.spawn(|| slot.with(|_| served.store(true, SeqCst)));
                eventually(|| slot.next.try_lock().is_err());
            });
            slot.with(|_| assert!(served.load(SeqCst)));
        });
    }
}
