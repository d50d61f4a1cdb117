//! What the models need of the machine: a hart's registers, and guest memory.

use crate::abi::{Error, SbiResult};

/// An SBI call's function ID and arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Call {
    /// `a6`
    pub function: u64,
    /// `a0` to `a5`
    pub args: [u64; 6],
}

/// The registers that entering and leaving a handler involve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reg {
    /// The next instruction to run. During an SBI call, the one after the `ecall`.
    Pc,
    /// The privilege mode: 1 for supervisor, 0 for user.
    Mode,
    /// `a6`
    A6,
    /// `a7`
    A7,
    /// The guest's `sstatus`.
    Sstatus,
    /// The guest's `sepc`.
    Sepc,
}

/// Bits of `sstatus`.
pub mod sstatus {
    /// Interrupts are on.
    pub const SIE: u64 = 1 << 1;
    /// Interrupts were on before the trap.
    pub const SPIE: u64 = 1 << 5;
    /// The trap came from supervisor mode.
    pub const SPP: u64 = 1 << 8;
    /// A landing pad was expected before the trap (Zicfilp).
    pub const SPELP: u64 = 1 << 23;
    /// A further trap would be a double trap (Ssdbltrp).
    pub const SDT: u64 = 1 << 24;

    /// What a trap makes of `old`, if it comes from supervisor mode or not.
    pub const fn after_trap(old: u64, from_supervisor: bool) -> u64 {
        let were_on = if old & SIE == 0 { 0 } else { SPIE };
        old & !(SIE | SPIE | SPP) | were_on | if from_supervisor { SPP } else { 0 }
    }
}

/// The registers of a hart that is not running. The hart has no H extension.
pub trait Registers {
    /// Reads a register.
    fn get(&mut self, reg: Reg) -> u64;

    /// Writes a register.
    fn set(&mut self, reg: Reg, value: u64);

    /// Which of [`sstatus::SPELP`] and [`sstatus::SDT`] the hart has.
    fn optional_sstatus_bits(&self) -> u64 {
        0
    }
}

/// Guest RAM, by physical address.
pub trait Memory {
    /// Whether all of these bytes are RAM.
    fn contains(&self, address: u64, bytes: u64) -> bool;

    /// Reads an aligned little-endian word that [`Memory::contains`] has vouched for.
    fn read(&self, address: u64) -> u64;

    /// Writes an aligned little-endian word that [`Memory::contains`] has vouched for.
    fn write(&self, address: u64, value: u64);
}

/// Checks a buffer that the guest names by the two halves of an address.
pub(crate) fn shared_memory(
    memory: &impl Memory,
    [low, high]: [u64; 2],
    bytes: u64,
) -> SbiResult<u64> {
    if high == 0 && low.is_multiple_of(8) && memory.contains(low, bytes) {
        Ok(low)
    } else {
        Err(Error::InvalidAddress)
    }
}
