//! Kernel stacks.

use alloc::boxed::Box;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

const CANARY: u128 = 0x57ac_c0de_57ac_c0de_57ac_c0de_57ac_c0de;

/// Memory for `sp` to roam in, with a canary at the far end.
pub struct Stack(NonNull<[MaybeUninit<u128>]>);

// SAFETY: Rust code reaches nothing through it but the canary, which is written once.
unsafe impl Send for Stack {}
// SAFETY: as above.
unsafe impl Sync for Stack {}

impl Stack {
    pub fn new(bytes: usize) -> Self {
        let mut memory = Box::new_uninit_slice(bytes / size_of::<u128>());
        memory[0].write(CANARY);
        Self(Box::leak(memory).into())
    }

    pub fn top(&self) -> usize {
        self.0.as_ptr().cast::<u128>().wrapping_add(self.0.len()) as usize
    }

    pub fn check(&self) {
        // SAFETY: `new` wrote it.
        let canary = unsafe { self.0.cast::<u128>().read_volatile() };
        assert!(canary == CANARY, "a kernel stack has overflowed");
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: it is the box that `new` leaked.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
