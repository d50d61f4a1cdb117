//! Per-CPU variables.
//!
//! Each hart has a block that is a copy of the `.percpu` section. A variable's own address is its
//! *base*; a hart's copy lies at the base plus that hart's *offset*. There are four ways to a copy:
//!
//! | Way                                  | Reaches          | Needs                           |
//! | ------------------------------------ | ---------------- | ------------------------------- |
//! | [`PerCpu::this_cpu`]                 | this hart's word | nothing: trap return repairs it |
//! | [`hart_read!`], [`hart_write!`]      | this hart's word | a static; one instruction       |
//! | [`PerCpu::get`], [`PerCpu::pinned`]  | this hart's copy | a guard                         |
//! | [`PerCpu::on`]                       | any hart's copy  | the hart                        |
//!
//! There is no fifth: `misuse.rs` lists what the compiler refuses.

mod counter;
pub mod isa;
#[cfg(misuse)]
mod misuse;
mod ops;
mod outlined;
mod pair;
mod recover;

use alloc::alloc::{alloc, handle_alloc_error};
use alloc::vec;
use alloc::vec::Vec;
use core::alloc::Layout;
use core::arch::asm;
use core::cell::UnsafeCell;

use spin::Once;

use crate::boot::machine;
use crate::hart::Hart;
use crate::mm::linker_symbol;
use crate::preempt::Pinned;
use crate::sched::Task;
pub use counter::BatchedCounter;
pub use ops::{ThisCpu, Word};
pub use outlined::{Outlined, this_cpu_cmpxchg128};
pub use pair::{Pair, Refused};
pub(crate) use recover::operation;
pub use recover::{REPAIRS, repair};

/// Declares per-CPU variables.
macro_rules! per_cpu {
    ($($(#[$doc:meta])* $vis:vis static $name:ident: $type:ty = $value:expr;)*) => {$(
        $(#[$doc])*
        #[unsafe(link_section = ".percpu")]
        $vis static $name: $crate::percpu::PerCpu<$type> = {
            let value = $value;
            // SAFETY: it is a static in the template.
            unsafe { $crate::percpu::PerCpu::in_template(value) }
        };
    )*};
}

/// Reads this hart's copy of a static word. The one instruction leaves nothing to repair.
macro_rules! hart_read {
    ($variable:path) => {{
        let bits: u64;
        $crate::percpu::through_gp!($variable, ["lbu", "lhu", "lwu", "ld"], out(reg) bits);
        $variable.value_of(bits)
    }};
}

/// Writes this hart's copy of a static word, in one instruction.
macro_rules! hart_write {
    ($variable:path, $value:expr) => {{
        let bits = $variable.bits_of($value);
        $crate::percpu::through_gp!($variable, ["sb", "sh", "sw", "sd"], in(reg) bits);
    }};
}

macro_rules! through_gp {
    ($variable:path, [$b:literal, $h:literal, $w:literal, $d:literal], $($operand:tt)*) => {
        match $crate::percpu::PerCpu::bytes(&$variable) {
            1 => $crate::percpu::through_gp!($variable, $b, $($operand)*),
            2 => $crate::percpu::through_gp!($variable, $h, $($operand)*),
            4 => $crate::percpu::through_gp!($variable, $w, $($operand)*),
            _ => $crate::percpu::through_gp!($variable, $d, $($operand)*),
        }
    };
    ($variable:path, $instruction:literal, $($operand:tt)*) => {
        // SAFETY: the static is a per-CPU word of this width, and kernel.ld makes `%lo` of its
        // address its place in the block.
        unsafe {
            core::arch::asm!(
                concat!($instruction, " {}, %lo({})(gp)"),
                $($operand)*,
                sym $variable,
                options(nostack),
            )
        }
    };
}

pub(crate) use {hart_read, hart_write, per_cpu, through_gp};

/// One `T` for each hart. Handlers and other harts share each copy, so `T` is always `Sync`.
#[repr(transparent)]
pub struct PerCpu<T: Sync>(UnsafeCell<T>);

// SAFETY: only shared references to the copies are handed out.
unsafe impl<T: Sync> Sync for PerCpu<T> {}

impl<T: Sync> PerCpu<T> {
    /// # Safety
    /// The result must become a static in `.percpu`, as [`per_cpu!`] arranges.
    pub const unsafe fn in_template(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    fn base(&self) -> usize {
        self.0.get() as usize
    }

    pub fn on(&self, hart: Hart) -> &T {
        // SAFETY: every block holds a copy at the same place, for ever.
        unsafe { &*(self.base().wrapping_add(offset(hart)) as *const T) }
    }

    /// This hart's copy, for as long as the guard keeps it this hart.
    #[inline(always)]
    pub fn get<'a>(&'a self, _: &'a impl Pinned) -> &'a T {
        let offset: usize;
        // SAFETY: `tp` is the current task, whose cached offset leads to this hart's copy.
        unsafe {
            asm!("ld {}, {}(tp)", out(reg) offset, const Task::OFFSET, options(nostack));
            &*(self.base().wrapping_add(offset) as *const T)
        }
    }
}

impl<T: Sync, const N: usize> PerCpu<[T; N]> {
    /// An element, as a per-CPU variable of its own.
    pub fn at(&self, index: usize) -> &PerCpu<T> {
        // SAFETY: `PerCpu` is transparent, and the element lies in the template as the array does.
        unsafe { &(*core::ptr::from_ref(self).cast::<[PerCpu<T>; N]>())[index] }
    }
}

/// By hart ID.
static OFFSETS: Once<Vec<usize>> = Once::new();

pub fn offset(hart: Hart) -> usize {
    OFFSETS.get().expect("blocks come before harts")[hart.id()]
}

/// What `gp` holds on that hart.
pub fn block(hart: Hart) -> usize {
    linker_symbol!(__percpu_start).wrapping_add(offset(hart))
}

/// Gives each hart its copy of the template.
pub fn create_blocks() {
    let template = linker_symbol!(__percpu_start)..linker_symbol!(__percpu_end);
    let layout = Layout::from_size_align(template.len(), 64).expect("a small section");
    let mut offsets = vec![0; Hart::id_limit()];
    for &id in &machine().harts {
        // SAFETY: the template is not empty. It holds constant initial values, as the guards that
        // boot code has used are all dropped, and a constant can be copied bit for bit.
        let block = unsafe {
            let block = alloc(layout);
            if block.is_null() {
                handle_alloc_error(layout);
            }
            block.copy_from_nonoverlapping(template.start as *const u8, template.len());
            block
        };
        offsets[id] = (block as usize).wrapping_sub(template.start);
    }
    OFFSETS.call_once(|| offsets);
}
