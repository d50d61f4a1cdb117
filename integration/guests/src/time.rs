//! The clock, and ways to wait.

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{csr, sbi};

pub const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
/// Long enough for an emulated host on a busy machine.
const PATIENCE: u64 = 60 * SECOND;

/// A tick's length, in 65,536ths of a nanosecond.
static TICK: AtomicU64 = AtomicU64::new(0);
static SSTC: AtomicBool = AtomicBool::new(false);

pub(crate) fn init(frequency: u64, sstc: bool) {
    SSTC.store(sstc, Relaxed);
    TICK.store((SECOND << 16) / frequency, Relaxed);
}

/// Nanoseconds since some moment in the past.
pub fn now() -> u64 {
    u64::try_from((u128::from(csr!(time)) * u128::from(TICK.load(Relaxed))) >> 16).unwrap()
}

/// The nanoseconds that `work` takes.
pub fn measure(work: impl FnOnce()) -> u64 {
    let start = now();
    work();
    now() - start
}

/// Executes about this many instructions.
pub fn spin(instructions: u64) {
    // SAFETY: only counts a register down.
    unsafe { asm!("1: addi {0}, {0}, -1", "bgtz {0}, 1b", inout(reg) instructions / 2 => _) };
}

/// Waits for one of `interrupts`, or for an event, without taking a trap.
pub fn wait_for_interrupt(interrupts: u64) {
    let enabled = csr!(sstatus) & csr::SSTATUS_SIE;
    csr!(csrc sstatus, enabled);
    csr!(csrs sie, interrupts);
    // SAFETY: only waits.
    unsafe { asm!("wfi") };
    csr!(csrc sie, interrupts);
    csr!(csrs sstatus, enabled);
}

/// Gives the host's CPU away. KVM serves all of it, so the VMM sees nothing.
pub fn sleep(nanoseconds: u64) {
    let end = csr!(time) + (nanoseconds << 16) / TICK.load(Relaxed);
    while csr!(time) < end {
        // Without the bridge, KVM loses a deadline set by SBI call if the host switches threads just then.
        if SSTC.load(Relaxed) {
            csr!(csrw stimecmp, end);
        } else {
            sbi::call(sbi::TIMER, 0, [end]).unwrap();
        }
        wait_for_interrupt(csr::TIMER_INTERRUPT);
    }
}

/// Waits until `condition` holds, and panics if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = now();
    while !condition() {
        let waited = now() - start;
        assert!(waited < PATIENCE, "gave up waiting until {what}");
        // The hart that we wait for may need this host CPU.
        if waited > MILLISECOND {
            sleep(MILLISECOND / 2);
        }
    }
}
