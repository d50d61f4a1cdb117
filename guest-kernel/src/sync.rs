//! Locks. None is for SSE handlers, which may have interrupted the holder.

use core::cell::UnsafeCell;
use core::hint::spin_loop;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::preempt::{self, IrqGuard, Pinned, PreemptGuard};

/// For data that only tasks touch.
pub type SpinLock<T> = Lock<T, PreemptGuard>;
/// For data that interrupt handlers touch too.
pub type IrqLock<T> = Lock<T, IrqGuard>;

/// A spinning lock whose holder also holds a `G`.
pub struct Lock<T, G> {
    locked: AtomicBool,
    data: UnsafeCell<T>,
    guard: PhantomData<fn() -> G>,
}

// SAFETY: the lock lends the data to one holder at a time.
unsafe impl<T: Send, G> Sync for Lock<T, G> {}

impl<T, G: Pinned> Lock<T, G> {
    pub const fn new(data: T) -> Self {
        Self {
            locked: AtomicBool::new(false),
            data: UnsafeCell::new(data),
            guard: PhantomData,
        }
    }

    pub fn lock(&self) -> Locked<'_, T, G> {
        assert!(
            preempt::nmi_depth() == 0,
            "an SSE handler may not lock, allocate or block"
        );
        let _guard = G::new();
        while self.locked.swap(true, Acquire) {
            while self.locked.load(Relaxed) {
                spin_loop();
            }
        }
        Locked { lock: self, _guard }
    }
}

pub struct Locked<'a, T, G> {
    lock: &'a Lock<T, G>,
    _guard: G,
}

impl<T, G> Deref for Locked<'_, T, G> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the lock is held.
        unsafe { &*self.lock.data.get() }
    }
}

impl<T, G> DerefMut for Locked<'_, T, G> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the lock is held.
        unsafe { &mut *self.lock.data.get() }
    }
}

impl<T, G> Drop for Locked<'_, T, G> {
    fn drop(&mut self) {
        self.lock.locked.store(false, Release);
    }
}
