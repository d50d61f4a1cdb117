//! A virtio device behind its lock.

use std::sync::Mutex;

use super::{Device, Mmio};
use crate::sync::lock;

pub struct Slot<D: ?Sized = dyn Device> {
    /// Held by whoever is next. A mutex alone is not fair: a device's thread that lets go and comes
    /// straight back, as it does under endless requests, is in again before a waiter has woken.
    next: Mutex<()>,
    mmio: Mutex<Mmio<D>>,
}

impl<D> Slot<D> {
    pub fn new(mmio: Mmio<D>) -> Self {
        Self {
            next: Mutex::new(()),
            mmio: Mutex::new(mmio),
        }
    }
}

impl<D: Device + ?Sized> Slot<D> {
    #[inline]
    pub fn with<T>(&self, action: impl FnOnce(&mut Mmio<D>) -> T) -> T {
        let next = lock(&self.next);
        let mut mmio = lock(&self.mmio);
        drop(next);
        let result = action(&mut mmio);
        // Woken any sooner, it might preempt us only to wait for the lock.
        let sleeper = mmio.device.thread_to_wake();
        drop(mmio);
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
    use crate::devices::irq::Controller;
    use crate::devices::tests::{Board, Raised, eventually};

    #[test]
    fn a_thread_that_comes_straight_back_lets_a_waiter_in_first() {
        let line = Controller::Aplic(Arc::new(Raised::default())).line(1);
        let slot = Slot::new(Entropy::attach(&Board::bare(false).memory, line));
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
