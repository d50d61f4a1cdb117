//! The heap: a buddy allocator that is given RAM as it runs out.
//!
//! It writes a link into each free block. Given all RAM at once, it would make a host clear a huge
//! page for every one.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use buddy_system_allocator::Heap;

use super::linker_symbol;
use crate::boot::machine;
use crate::sync::IrqLock;

/// What follows the image is free on any machine. This much serves to read the device tree.
const BOOTSTRAP: usize = 64 * 1024;

const HUGE_PAGE: usize = 2 << 20;

struct State {
    heap: Heap<39>,
    /// No RAM from here on is in the heap yet.
    frontier: Option<usize>,
}

impl State {
    fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        loop {
            match self.heap.alloc(layout) {
                Ok(block) => return Some(block),
                Err(()) => self.grow(layout.size().max(layout.align()).next_power_of_two())?,
            }
        }
    }

    /// Adds an aligned block of this size if the next stretch of RAM has one, or else that stretch.
    #[cold]
    fn grow(&mut self, size: usize) -> Option<()> {
        let frontier = self.frontier?;
        let ahead = machine().ram.iter().filter(|ram| ram.end > frontier);
        let ram = ahead.min_by_key(|ram| ram.start)?;
        let start = ram.start.max(frontier);
        let end = start.next_multiple_of(size).saturating_add(size);
        let end = end.min(ram.end).next_multiple_of(HUGE_PAGE).min(ram.end);
        // SAFETY: it is the kernel's RAM beyond its image, and the frontier passes it only once.
        unsafe { self.heap.add_to_heap(start, end) };
        self.frontier = Some(end);
        Some(())
    }
}

struct Allocator(IrqLock<State>);

#[global_allocator]
static ALLOCATOR: Allocator = Allocator(IrqLock::new(State {
    heap: Heap::new(),
    frontier: None,
}));

// SAFETY: the buddy allocator keeps the contract, and the lock serialises it.
unsafe impl GlobalAlloc for Allocator {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        loop {
            let block = self.0.lock().allocate(layout);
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
            self.0.lock().heap.dealloc(block, layout);
        }
    }
}

pub fn bootstrap() {
    let start = linker_symbol!(__image_end);
    // SAFETY: it is RAM that is neither the image nor reserved, and this runs once.
    unsafe {
        ALLOCATOR
            .0
            .lock()
            .heap
            .add_to_heap(start, start + BOOTSTRAP)
    };
}

/// Lets the heap grow into the RAM that the device tree names.
pub fn allow_growth() {
    ALLOCATOR.0.lock().frontier = Some(linker_symbol!(__image_end) + BOOTSTRAP);
}

pub fn bytes_in_use() -> usize {
    ALLOCATOR.0.lock().heap.stats_alloc_actual()
}
