//! The preempt count, and the guards that raise it.
//!
//! One 64-bit word in the hart's block says whether the running task may be switched out:
//!
//! | Bits  | Meaning                                  |
//! | ----- | ---------------------------------------- |
//! | 0-7   | live [`PreemptGuard`]s                   |
//! | 8-15  | softirqs in Linux; this kernel has none  |
//! | 16-23 | live [`IrqGuard`]s                       |
//! | 24-27 | trap handlers                            |
//! | 28-31 | SSE handlers                             |
//! | 32    | need-resched, inverted                   |
//!
//! So the word is zero exactly when it is time to reschedule, and one load finds out.
//!
//! The low half is updated with a plain load and store. Whatever interrupts between the two leaves
//! it as it was. A migration between them is harmless too: it happens only at a count of zero, the
//! task resumes only at a count of zero, and `gp` then names the new hart's word. The halves are
//! stored separately, so an interrupt's request to reschedule is never overwritten.

use core::arch::{asm, naked_asm};
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::percpu::{hart_read, per_cpu};
use crate::{csr, sched};

const PREEMPT: u32 = 1;
pub const IRQ_OFF: u32 = 1 << 16;
pub const HARDIRQ: u32 = 1 << 24;
pub const NMI: u32 = 1 << 28;

#[repr(C, align(8))]
struct Count {
    depths: AtomicU32,
    may_run_on: AtomicU32,
}

per_cpu! {
    // A hart starts as if it held an `IrqGuard`.
    static COUNT: Count = Count {
        depths: AtomicU32::new(IRQ_OFF),
        may_run_on: AtomicU32::new(1),
    };
    static UNMASKS: AtomicU64 = AtomicU64::new(0);
}

/// Loads from or stores to the count, `$offset` bytes in.
macro_rules! count {
    ($instruction:literal, $offset:literal, $($operand:tt)*) => {
        // SAFETY: `gp` is this hart's block, and no other hart touches its count.
        unsafe {
            asm!(
                concat!($instruction, " {}, %lo({count} + ", $offset, ")(gp)"),
                $($operand)*,
                count = sym COUNT,
                options(nostack),
            )
        }
    };
}

/// The low half of the count.
#[inline(always)]
pub fn depths() -> u32 {
    let depths;
    count!("lw", 0, out(reg) depths);
    depths
}

#[inline(always)]
fn add(amount: u32) -> u32 {
    let depths = depths().wrapping_add(amount);
    count!("sw", 0, in(reg) depths);
    depths
}

/// How many SSE handlers are running on this hart.
pub fn nmi_depth() -> u32 {
    depths() / NMI
}

/// Runs code that the hardware entered with interrupts off, and says so in the count.
#[inline(always)]
pub fn within<T>(context: u32, code: impl FnOnce() -> T) -> T {
    add(context);
    let result = code();
    add(context.wrapping_neg());
    result
}

/// The `separate-resched` feature builds the scheme that folding replaces, with need-resched as a
/// flag of the task, for `bench-pipes` to measure against.
pub const FOLDED: bool = !cfg!(feature = "separate-resched");

pub fn set_need_resched(needed: bool) {
    match FOLDED {
        true => count!("sw", 4, in(reg) usize::from(!needed)),
        false => sched::with_current(|task| task.need_resched.store(needed, Relaxed)),
    }
}

pub fn need_resched() -> bool {
    if !FOLDED {
        return sched::with_current(|task| task.need_resched.load(Relaxed));
    }
    let may_run_on: usize;
    count!("lw", 4, out(reg) may_run_on);
    may_run_on == 0
}

/// Whether to reschedule now, given the low half that was just stored. Loading the word anew
/// catches a request that came since that half was loaded.
#[inline(always)]
pub fn is_due(depths: u32) -> bool {
    if !FOLDED {
        return depths == 0 && need_resched();
    }
    let word: u64;
    count!("ld", 0, out(reg) word);
    word == 0
}

/// Proof that the task stays on its hart.
///
/// # Safety
/// No task switch may happen on the hart while a value lives, and the type must not be `Send`.
pub unsafe trait Pinned {
    fn new() -> Self;
}

/// Defers preemption. Interrupts still run.
#[must_use]
pub struct PreemptGuard(PhantomData<*const ()>);

// SAFETY: the count is above zero while it lives.
unsafe impl Pinned for PreemptGuard {
    #[inline(always)]
    fn new() -> Self {
        add(PREEMPT);
        Self(PhantomData)
    }
}

impl Drop for PreemptGuard {
    #[inline(always)]
    fn drop(&mut self) {
        if is_due(add(PREEMPT.wrapping_neg())) {
            sched::preempt();
        }
    }
}

/// Defers interrupts, and preemption with them. SSE handlers still run.
///
/// The count remembers the nesting, so guards can be dropped in any order.
#[must_use]
pub struct IrqGuard(PhantomData<*const ()>);

impl IrqGuard {
    #[inline(always)]
    pub fn new() -> Self {
        irq_mask();
        add(IRQ_OFF);
        Self(PhantomData)
    }

    /// Lends a guard to trap return, where interrupts are off and must stay so afterwards.
    pub fn while_masked(code: impl FnOnce(&Self)) {
        irq_mask();
        within(IRQ_OFF, || code(&ManuallyDrop::new(Self(PhantomData))));
    }

    /// Ends a guard that lies inside another, without the code that only the outermost needs.
    #[inline(always)]
    pub fn drop_nested(self) {
        add(IRQ_OFF.wrapping_neg());
        core::mem::forget(self);
    }

    /// Takes over the guard that a new task or hart is born with.
    ///
    /// # Safety
    /// Call it once, at that birth.
    pub unsafe fn inherited() -> Self {
        Self(PhantomData)
    }
}

// SAFETY: the count is above zero while it lives.
unsafe impl Pinned for IrqGuard {
    #[inline(always)]
    fn new() -> Self {
        Self::new()
    }
}

impl Drop for IrqGuard {
    #[inline(always)]
    fn drop(&mut self) {
        let depths = add(IRQ_OFF.wrapping_neg());
        if depths < IRQ_OFF {
            // SAFETY: no guard and no handler is left that needs interrupts off.
            unsafe { irq_unmask() };
            if is_due(depths) {
                sched::preempt();
            }
        }
    }
}

#[inline(always)]
pub fn irq_mask() {
    // SAFETY: holding interrupts back endangers no data.
    unsafe { asm!("csrci sstatus, {}", const csr::SSTATUS_SIE, options(nostack)) };
}

/// The length of [`irq_unmask`].
pub const UNMASK_INSTRUCTIONS: u64 = 5;

/// The kernel's one unmask boundary. Interrupts that were held back all strike here, so a profile
/// taken by interrupt blames this function. It counts its calls, which gives its true share.
///
/// # Safety
/// Nothing on this hart may rely on interrupts being off.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn irq_unmask() {
    naked_asm!(
        "ld t0, %lo({calls})(gp)",
        "addi t0, t0, 1",
        "sd t0, %lo({calls})(gp)",
        "csrsi sstatus, {sie}",
        "ret",
        calls = sym UNMASKS,
        sie = const csr::SSTATUS_SIE,
    )
}

/// How often this hart has called [`irq_unmask`].
pub fn unmasks() -> u64 {
    hart_read!(UNMASKS)
}
