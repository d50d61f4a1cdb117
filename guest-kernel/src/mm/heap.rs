//! The heap: all free RAM under a buddy allocator, which touches little of it until it is used.

use core::alloc::{GlobalAlloc, Layout};
use core::ops::Range;
use core::ptr::{self, NonNull};

use buddy_system_allocator::Heap;

use super::linker_symbol;
use crate::boot::machine;
use crate::sync::IrqLock;

/// What follows the image is free on any machine. This much serves to read the device tree.
const BOOTSTRAP: usize = 64 * 1024;

struct Allocator(IrqLock<Heap<39>>);

#[global_allocator]
static ALLOCATOR: Allocator = Allocator(IrqLock::new(Heap::new()));

// SAFETY: the buddy allocator keeps the contract, and the lock serialises it.
unsafe impl GlobalAlloc for Allocator {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        loop {
            let block = self.0.lock().alloc(layout);
            let block = block.map_or(ptr::null_mut(), NonNull::as_ptr);
            // A block on a retired page stays allocated for ever.
            if block.is_null()
                || !crate::ras::touches_retired(block.addr()..block.addr() + layout.size())
            {
                return block;
            }
        }
    }

    #[inline(never)]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if let Some(block) = NonNull::new(block) {
            self.0.lock().dealloc(block, layout);
        }
    }
}

fn bootstrap_range() -> Range<usize> {
    linker_symbol!(__image_end)..linker_symbol!(__image_end) + BOOTSTRAP
}

fn add(free: Range<usize>) {
    if !free.is_empty() {
        // SAFETY: the two callers, each run once, pass RAM that is neither the image nor reserved.
        unsafe { ALLOCATOR.0.lock().add_to_heap(free.start, free.end) };
    }
}

pub fn bootstrap() {
    add(bootstrap_range());
}

pub fn add_free_memory() {
    for ram in &machine().ram {
        add(ram.start.max(bootstrap_range().end)..ram.end);
    }
}

pub fn bytes_in_use() -> usize {
    ALLOCATOR.0.lock().stats_alloc_actual()
}
