//! SiFive's test finisher, with which a guest of QEMU's `virt` machine powers off or reboots.

use super::bus::BusDevice;
use crate::arch::layout::FINISHER_BASE;

/// The commands, in the lower half of its one register.
pub const PASS: u16 = 0x5555;
pub const FAIL: u16 = 0x3333;
pub const RESET: u16 = 0x7777;

/// It has no state. The vCPU that stores a [`Command`] acts on it, so that it stops at that store.
pub(super) struct Finisher;

impl BusDevice for Finisher {}

/// What a guest asks of the finisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Pass,
    /// With a code of the guest's choice.
    Fail(u16),
    Reset,
}

impl Command {
    /// The command in a store, if it is one. OpenSBI stores two bytes, and Linux four.
    pub fn decode(address: u64, data: &[u8]) -> Option<Self> {
        if address != FINISHER_BASE {
            return None;
        }
        let mut halves = data.as_chunks().0.iter().copied().map(u16::from_le_bytes);
        match halves.next()? {
            PASS => Some(Self::Pass),
            FAIL => Some(Self::Fail(halves.next().unwrap_or(0))),
            RESET => Some(Self::Reset),
            _ => None,
        }
    }
}
