//! Entering a handler and resuming from it: mirror images (SBI 3.0, "Software Event Injection"
//! and "Software Event Completion").

use crate::abi::sse::flags;
use crate::platform::sstatus::{SDT, SIE, SPELP, SPIE, SPP, after_trap};
use crate::platform::{Reg, Registers};

/// The flags that stand for `sstatus` bits. The `hstatus` ones are stored and mean nothing.
const FLAG_BITS: [(u64, u64); 4] = [
    (flags::SPP, SPP),
    (flags::SPIE, SPIE),
    (flags::SPELP, SPELP),
    (flags::SDT, SDT),
];

/// What entry overwrites: the four `INTERRUPTED_*` attributes.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Interrupted {
    pub sepc: u64,
    pub flags: u64,
    pub a6: u64,
    pub a7: u64,
}

/// Sends the hart to `entry_pc` as a trap would, and returns what [`resume`] needs.
#[inline(always)]
pub(super) fn enter(
    regs: &mut impl Registers,
    hart: usize,
    entry_pc: u64,
    arg: u64,
) -> Interrupted {
    let old = regs.get(Reg::Sstatus);
    let saved = Interrupted {
        sepc: regs.get(Reg::Sepc),
        flags: FLAG_BITS
            .iter()
            .fold(0, |all, &(flag, bit)| with(all, flag, old & bit != 0)),
        a6: regs.get(Reg::A6),
        a7: regs.get(Reg::A7),
    };
    let status = after_trap(old, regs.get(Reg::Mode) != 0);
    let status = status & !SPELP | regs.optional_sstatus_bits() & SDT;
    let pc = regs.get(Reg::Pc);
    regs.set(Reg::Sepc, pc);
    regs.set(Reg::Sstatus, status);
    regs.set(Reg::A6, hart as u64);
    regs.set(Reg::A7, arg);
    regs.set(Reg::Mode, 1);
    regs.set(Reg::Pc, entry_pc);
    saved
}

/// Returns as `sret` would, to the live `sepc` and `sstatus`, and puts back what entry overwrote.
#[inline(always)]
pub(super) fn resume(regs: &mut impl Registers, saved: &Interrupted) {
    let old = regs.get(Reg::Sstatus);
    let present = SPP | SPIE | regs.optional_sstatus_bits();
    let mut status = with(old, SIE, old & SPIE != 0);
    for (flag, bit) in FLAG_BITS {
        status = with(status, bit & present, saved.flags & flag != 0);
    }
    let pc = regs.get(Reg::Sepc);
    regs.set(Reg::Pc, pc);
    regs.set(Reg::Mode, u64::from(old & SPP != 0));
    regs.set(Reg::A7, saved.a7);
    regs.set(Reg::A6, saved.a6);
    regs.set(Reg::Sstatus, status);
    regs.set(Reg::Sepc, saved.sepc);
}

fn with(word: u64, bit: u64, set: bool) -> u64 {
    if set { word | bit } else { word & !bit }
}
