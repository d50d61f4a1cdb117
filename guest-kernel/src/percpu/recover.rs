//! The protocol that lets a per-CPU operation be preempted and migrated.
//!
//! An operation uses three registers: the variable's base, the hart's offset, and their sum. It
//! records their numbers in the task, forms the address, makes its one access and erases the record.
//! Trap entry moves the record into the frame, and trap return [`repair`]s the last two registers
//! for the hart that it is now on. The pc is never rewound, so this is right at every instruction:
//! before the access it steers it, and afterwards it changes two dead registers.

use core::sync::atomic::AtomicU64;

use super::per_cpu;
use crate::sched;
use crate::trap::Frame;

/// Runs `$access`, which finds this hart's copy of `$base` in `{address}`. Unsafe.
///
/// Linux's record is a halfword, which takes two instructions to build. Here the same 15 bits start
/// at bit 12 of a word, where one `lui` puts them. With `$recover` false no record is made, and the
/// caller must keep the task on its hart.
macro_rules! operation {
    ($recover:expr, $base:expr, [$($access:expr),* $(,)?], $($operands:tt)*) => {
        core::arch::asm!(
            ".set .Lnumber, 0",
            ".irp name, zero,ra,sp,gp,tp,t0,t1,t2,s0,s1,a0,a1,a2,a3,a4,a5,a6,a7,s2,s3,s4,s5,s6,s7,s8,s9,s10,s11,t3,t4,t5,t6",
            ".set .Lx_\\name, .Lnumber",
            ".set .Lnumber, .Lnumber + 1",
            ".endr",
            ".option push",
            ".option arch, +a, +zabha, +zacas",
            ".if {recover}",
            "lui {address}, .Lx_{base} + 32 * .Lx_{offset} + 1024 * .Lx_{address}",
            "sw {address}, {OPERATION}(tp)",
            ".endif",
            "ld {offset}, {OFFSET}(tp)",
            "add {address}, {base}, {offset}",
            $($access,)*
            ".if {recover}",
            "sw zero, {OPERATION}(tp)",
            ".endif",
            ".option pop",
            base = in(reg) $base,
            offset = out(reg) _,
            address = out(reg) _,
            recover = const $recover as u8,
            OPERATION = const $crate::sched::Task::OPERATION,
            OFFSET = const $crate::sched::Task::OFFSET,
            $($operands)*
            options(nostack),
        )
    };
}
pub(crate) use operation;

per_cpu! {
    /// How many operations began on another hart and resumed on this one.
    pub static REPAIRS: AtomicU64 = AtomicU64::new(0);
}

/// Points the operation that `frame` interrupted, if any, at this hart. Interrupts are off.
///
/// `left` is the offset of the hart on which the trap was taken.
pub fn repair(frame: &mut Frame, left: usize) {
    let here = sched::with_current(|task| task.offset());
    if frame.operation == 0 || here == left {
        return;
    }
    let [base, offset, address] = [12, 17, 22].map(|bit| (frame.operation >> bit & 31) as usize);
    frame.x[offset] = here;
    frame.x[address] = frame.x[base].wrapping_add(here);
    REPAIRS.this_cpu().add(1);
}
