//! Which optional atomic instructions the operations may use.
//!
//! Each hart tries them out. The device tree cannot be asked: Linux 6.12's KVM never reports Zabha,
//! although its instructions run.

use core::arch::naked_asm;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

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

pub fn probe_this_hart() {
    forbid(probe(&mut 0));
}

/// Returns the extensions whose instruction trapped.
#[unsafe(naked)]
extern "C" fn probe(scratch: &mut u64) -> u8 {
    naked_asm!(
        ".option push",
        ".option arch, +a, +zabha, +zacas",
        "mv t0, a0",
        "li a0, 0",
        "li a1, {ZABHA}",
        "amoadd.b zero, zero, (t0)",
        "li a1, {ZACAS}",
        "amocas.d zero, zero, (t0)",
        "ret",
        ".option pop",
        ZABHA = const ZABHA,
        ZACAS = const ZACAS,
    )
}

/// If an illegal instruction was one of [`probe`]'s, adds the extension in `a1` to its result.
pub fn probe_failed(frame: &mut Frame) -> bool {
    const LONGEST: usize = 6 * 4;
    let in_probe = frame.pc.wrapping_sub(probe as *const () as usize) < LONGEST;
    if in_probe {
        frame.x[A0] |= frame.x[A0 + 1];
    }
    in_probe
}
