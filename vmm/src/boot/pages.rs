//! Spares a small guest the cost of huge pages.
//!
//! The first touch of guest RAM clears a whole huge page, which costs as much as about twenty small
//! ones. That suits a kernel that goes on to use the rest, and is a fifth of a small guest's launch.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

/// A kernel up to this size, with its BSS, cannot need twenty pages of its own.
const TINY: u64 = 64 << 10;
/// A kernel up to this size is no Linux, which would soon use the memory around its device tree.
const SMALL: u64 = 2 << 20;

/// Touches fresh RAM where a small page will do. Its neighbours then come small too, until the
/// host joins them in the background.
pub fn prefer_small(memory: &GuestMemoryMmap, kernel: std::ops::Range<u64>, fdt: u64) {
    let size = kernel.end.saturating_sub(kernel.start);
    // SAFETY: these calls take no pointer. If they fail we get huge pages, which are merely dearer.
    let control = |option, value: u64| unsafe { libc::prctl(option, value, 0_u64, 0_u64, 0_u64) };
    if size > SMALL || control(libc::PR_GET_THP_DISABLE, 0) != 0 {
        return;
    }
    control(libc::PR_SET_THP_DISABLE, 1);
    for address in [fdt]
        .into_iter()
        .chain((size <= TINY).then_some(kernel.start))
    {
        // The load that follows reports an address outside RAM.
        let _ = memory.write_obj(0_u8, GuestAddress(address));
    }
    control(libc::PR_SET_THP_DISABLE, 0);
}
