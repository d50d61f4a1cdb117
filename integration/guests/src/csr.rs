//! Supervisor CSRs.

pub const SSTATUS_SIE: u64 = 1 << 1;
pub const SSTATUS_SPIE: u64 = 1 << 5;
pub const SSTATUS_SPP: u64 = 1 << 8;
pub const SSTATUS_FS: u64 = 3 << 13;
pub const SSTATUS_SUM: u64 = 1 << 18;
pub const SSTATUS_MXR: u64 = 1 << 19;
/// In `sie` and `sip`.
pub const SOFTWARE_INTERRUPT: u64 = 1 << 1;
/// In `sie` and `sip`.
pub const TIMER_INTERRUPT: u64 = 1 << 5;

/// `csr!(name)` reads a CSR, and `csr!(csrw name, value)` writes it; likewise `csrs` and `csrc`.
#[macro_export]
macro_rules! csr {
    ($name:ident) => {{
        let value: u64;
        // SAFETY: reading a CSR changes nothing.
        unsafe { core::arch::asm!(concat!("csrr {}, ", stringify!($name)), out(reg) value) };
        value
    }};
    ($op:ident $name:ident, $value:expr) => {{
        let value: u64 = $value;
        // SAFETY: the guests write only trap state, and an unexpected trap ends in a panic.
        unsafe {
            core::arch::asm!(concat!(stringify!($op), " ", stringify!($name), ", {}"), in(reg) value)
        };
    }};
}

/// What a trap or an event overwrites, and what completing an event must put back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrapState {
    pub sepc: u64,
    /// Only SIE, SPIE and SPP.
    pub sstatus: u64,
}

impl TrapState {
    pub const BITS: u64 = SSTATUS_SIE | SSTATUS_SPIE | SSTATUS_SPP;

    pub fn read() -> Self {
        Self {
            sepc: csr!(sepc),
            sstatus: csr!(sstatus) & Self::BITS,
        }
    }

    pub fn write(self) {
        csr!(csrw sepc, self.sepc);
        csr!(csrc sstatus, Self::BITS);
        csr!(csrs sstatus, self.sstatus & Self::BITS);
    }
}
