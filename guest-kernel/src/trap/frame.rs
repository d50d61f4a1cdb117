//! The registers of interrupted code.

use crate::csr;

pub const SP: usize = 2;
pub const A0: usize = 10;
pub const A6: usize = 16;
pub const A7: usize = 17;

/// Filled by trap entry and by SSE entry.
#[derive(Clone, Default)]
#[repr(C, align(16))]
pub struct Frame {
    /// By register number. A trap from the kernel leaves out `gp` and `tp`.
    pub x: [usize; 32],
    pub sstatus: usize,
    /// The per-CPU operation that was under way, or zero.
    pub operation: u32,
    /// With `pc`, this ends the frame in an ordinary frame record, so that any unwinder walks from
    /// a handler into the code that it interrupted.
    pub fp: usize,
    pub pc: usize,
}

impl Frame {
    pub fn in_user_mode(&self) -> bool {
        self.sstatus & csr::SSTATUS_SPP == 0
    }

    pub fn interrupts_were_on(&self) -> bool {
        self.in_user_mode() || self.sstatus & csr::SSTATUS_SPIE != 0
    }
}
