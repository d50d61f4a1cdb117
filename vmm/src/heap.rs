//! The allocator: dlmalloc for small blocks, and the system's for the rest.
//!
//! glibc keeps freed small blocks in a cache for each thread. Harts free what the main thread
//! allocates, so in a long run those caches fill, and each of their blocks keeps a page resident.

use std::alloc::{GlobalAlloc, Layout, System};

use dlmalloc::GlobalDlmalloc;

/// The largest block that glibc would cache.
const SMALL: usize = 1032;

pub struct Heap;

fn is_small(layout: Layout) -> bool {
    layout.size() <= SMALL
}

// SAFETY: a block's layout never changes without a call to `realloc`, so each goes back to the
// allocator that made it. Both are sound, and the callers' promises are passed on unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { owner(layout).alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe { owner(layout).alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { owner(layout).dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the new layout, and the two blocks are apart.
        unsafe {
            let new = Layout::from_size_align_unchecked(size, old.align());
            if is_small(old) == is_small(new) {
                return owner(old).realloc(block, old, size);
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, old.size().min(size));
                self.dealloc(block, old);
            }
            moved
        }
    }
}

fn owner(layout: Layout) -> &'static dyn GlobalAlloc {
    if is_small(layout) {
        &GlobalDlmalloc
    } else {
        &System
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_keeps_its_bytes_as_it_changes_hands() {
        let layout = |size| Layout::from_size_align(size, 8).unwrap();
        // SAFETY: each call gets the block's current layout, and only its first bytes are used.
        unsafe {
            let mut block = Heap.alloc(layout(16));
            block.cast::<[u8; 16]>().write([7; 16]);
            for [old, new] in [
                [16, SMALL],
                [SMALL, SMALL + 1],
                [SMALL + 1, 1 << 20],
                [1 << 20, 16],
            ] {
                block = Heap.realloc(block, layout(old), new);
                assert_eq!(block.cast::<[u8; 16]>().read(), [7; 16]);
            }
            Heap.dealloc(block, layout(16));
        }
    }
}
