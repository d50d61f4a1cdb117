//! Breakpoints and stepping, which gdb, exact injection and sweeps all build on.
//!
//! KVM has neither hardware breakpoints nor a single step on RISC-V. All it can do is turn every
//! `ebreak` into an exit. So a breakpoint is a `c.ebreak` patched into guest memory
//! ([`breakpoints`]), and a step is a run to a breakpoint on each instruction that may come next.
//! One [`Session`] at a time drives that from the main thread. The harts' half is `hart::debug`.

mod breakpoints;
mod session;

pub use breakpoints::{Breakpoints, Cause, SYS_RISCV_FLUSH_ICACHE, flush_instruction_caches};
pub use session::{POKE, Session};

use super::kvm;
use crate::paging::Unmapped;

/// What a hart tells a session.
#[derive(Clone, Debug)]
pub enum News {
    /// It is held before the instruction at a breakpoint.
    Hit { pc: u64, physical: u64 },
    /// The handler that it was to watch has completed, and left these registers changed.
    Returned(Vec<String>),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kvm(#[from] kvm::Error),
    #[error("{0}, on any hart; check the address, or wait until the guest has mapped it")]
    Unmapped(#[from] Unmapped),
    #[error("{0} is using breakpoints in the guest; try again when it has finished")]
    InUse(&'static str),
}

impl From<Error> for crate::qmp::Error {
    fn from(error: Error) -> Self {
        Self::new(error)
    }
}
