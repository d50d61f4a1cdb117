//! Memory: the heap, page tables and stacks.

pub mod heap;
pub mod paging;
mod stack;

use crate::boot::machine;
use crate::sched;
pub use stack::Stack;

pub const PAGE: usize = 4096;

/// The address of a symbol from kernel.ld.
macro_rules! linker_symbol {
    ($name:ident) => {{
        unsafe extern "C" {
            static $name: [u8; 0];
        }
        &raw const $name as usize
    }};
}
pub(crate) use linker_symbol;

/// Reads a word of the kernel or of the current user task, if it is there right now. It neither
/// faults nor locks, so an SSE handler can follow any pointer with it.
pub fn peek(address: usize) -> Option<usize> {
    if !address.is_multiple_of(size_of::<usize>()) {
        return None;
    }
    let in_kernel = machine().ram.iter().any(|ram| ram.contains(&address));
    let physical = match in_kernel {
        true => address,
        false => sched::with_current(|task| task.space()?.resident(address))?,
    };
    // SAFETY: it is aligned, and in RAM that the kernel maps. A racing write only garbles the value.
    Some(unsafe { (physical as *const usize).read_volatile() })
}
