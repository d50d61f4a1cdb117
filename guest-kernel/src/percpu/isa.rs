//! Which optional atomic instructions the operations may use.

use core::arch::naked_asm;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::boot::{Machine, machine};
use crate::trap::Frame;
use crate::trap::frame::A0;

pub const ZABHA: u8 = 1;
pub const ZACAS: u8 = 2;
pub const NAMES: [(u8, &str); 2] = [(ZABHA, "zabha"), (ZACAS, "zacas")];

/// What some hart lacks or the command line forbids. Tasks migrate, so it holds for all harts.
static UNUSABLE: AtomicU8 = AtomicU8::new(0);

#[inline(always)]
pub fn has(extensions: u8) -> bool {
    UNUSABLE.load(Relaxed) & extensions == 0
}

pub fn forbid(extensions: u8) {
    UNUSABLE.fetch_or(extensions, Relaxed);
}

/// Runs `code` on the fallbacks. No 128-bit operation may be under way at either end.
pub fn without<T>(extensions: u8, code: impl FnOnce() -> T) -> T {
    let before = UNUSABLE.fetch_or(extensions, Relaxed);
    let result = code();
    UNUSABLE.store(before, Relaxed);
    result
}

/// Linux 6.12's KVM never reports Zabha, although its instructions run. So a hart that is new
/// enough to have Zacas tries one. Older harts are spared the trap, which passes through firmware.
pub fn probe_this_hart() {
    let Machine { zabha, zacas, .. } = *machine();
    if !zacas {
        forbid(ZACAS);
    }
    if !(zabha || zacas && zabha_runs(&mut 0)) {
        forbid(ZABHA);
    }
}

#[unsafe(naked)]
extern "C" fn zabha_runs(scratch: &mut u8) -> bool {
    naked_asm!(
        ".option push",
        ".option arch, +a, +zabha",
        "amoadd.b zero, zero, (a0)",
        ".option pop",
        "snez a0, a0",
        "ret",
    )
}

/// If an illegal instruction was the one in [`zabha_runs`], makes that return false.
pub fn probe_failed(frame: &mut Frame) -> bool {
    let in_probe = frame.pc == zabha_runs as *const () as usize;
    if in_probe {
        frame.x[A0] = 0;
    }
    in_probe
}
