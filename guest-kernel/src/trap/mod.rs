//! Interrupts and exceptions.

pub mod frame;

use core::arch::asm;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::debug::Symbol;
use crate::percpu::{self, per_cpu};
use crate::preempt::{self, HARDIRQ, IrqGuard};
use crate::sched::{self, Task};
use crate::{csr, time, user};
pub use frame::Frame;

/// Assembles a file beside the caller, with the macros of `macros.S`.
macro_rules! assembly {
    ($file:literal, $($operands:tt)*) => {
        core::arch::global_asm!(
            include_str!("../trap/macros.S"),
            ".pushsection .text.entry, \"ax\"",
            include_str!($file),
            ".popsection",
            FRAME_SIZE = const size_of::<$crate::trap::Frame>(),
            FRAME_SSTATUS = const core::mem::offset_of!($crate::trap::Frame, sstatus),
            FRAME_OPERATION = const core::mem::offset_of!($crate::trap::Frame, operation),
            FRAME_FP = const core::mem::offset_of!($crate::trap::Frame, fp),
            FRAME_PC = const core::mem::offset_of!($crate::trap::Frame, pc),
            TASK_OPERATION = const $crate::sched::Task::OPERATION,
            $($operands)*
        );
    };
}
pub(crate) use assembly;

assembly!(
    "entry.S",
    handle = sym handle,
    current = sym sched::CURRENT,
    user_sp = sym USER_SP,
    TASK_STACK_TOP = const Task::STACK_TOP,
    SSTATUS_SPP = const csr::SSTATUS_SPP,
);

unsafe extern "C" {
    fn trap_entry();
    pub fn trap_return();
}

per_cpu! {
    /// Where trap entry parks the user's `sp` while it finds the kernel stack.
    static USER_SP: AtomicUsize = AtomicUsize::new(0);
    /// How many `ebreak`s the kernel has stepped over.
    pub static BREAKPOINTS: AtomicU64 = AtomicU64::new(0);
}

const INTERRUPT: usize = 1 << 63;
const SOFTWARE: usize = INTERRUPT | 1;
const TIMER: usize = INTERRUPT | 5;
const ILLEGAL_INSTRUCTION: usize = 2;
const BREAKPOINT: usize = 3;

/// Points this hart's traps at the kernel.
pub fn install() {
    // SAFETY: this is the state that `trap_entry` expects in the kernel. Nothing saves floating-point
    // registers, so they are switched off.
    unsafe {
        csr::change!("csrw", "sscratch", 0);
        csr::change!("csrw", "stvec", trap_entry as *const ());
        csr::change!("csrc", "sstatus", csr::SSTATUS_FS);
        csr::change!(
            "csrw",
            "sie",
            csr::SOFTWARE_INTERRUPT | csr::TIMER_INTERRUPT
        );
    }
}

/// Takes an exception, and carries on.
pub fn breakpoint() {
    // SAFETY: `kernel_exception` steps over the four-byte form.
    unsafe { asm!(".option push", ".option norvc", "ebreak", ".option pop") };
}

#[unsafe(export_name = "trap_handle")]
extern "C" fn handle(frame: &mut Frame) {
    let (cause, value) = (csr::read!("scause"), csr::read!("stval"));
    match cause {
        SOFTWARE => preempt::within(HARDIRQ, sched::kicked),
        TIMER => preempt::within(HARDIRQ, || time::interrupt(frame)),
        _ if frame.in_user_mode() => user::exception(frame, cause, value),
        _ => preempt::within(HARDIRQ, || kernel_exception(frame, cause, value)),
    }

    if frame.interrupts_were_on() && preempt::is_due(preempt::depths()) {
        let left = sched::with_current(Task::offset);
        IrqGuard::while_masked(sched::reschedule);
        percpu::repair(frame, left);
    }
}

fn kernel_exception(frame: &mut Frame, cause: usize, value: usize) {
    match cause {
        BREAKPOINT => BREAKPOINTS.this_cpu().add(1),
        ILLEGAL_INSTRUCTION if percpu::isa::probe_failed(frame) => {}
        _ => panic!("trap {cause:#x} ({value:#x}) at {}", Symbol(frame.pc)),
    }
    frame.pc += 4;
}
