//! Control and status registers.

pub const SSTATUS_SIE: usize = 1 << 1;
pub const SSTATUS_SPIE: usize = 1 << 5;
pub const SSTATUS_SPP: usize = 1 << 8;
pub const SSTATUS_FS: usize = 3 << 13;

/// In both `sie` and `sip`.
pub const SOFTWARE_INTERRUPT: usize = 1 << 1;
pub const TIMER_INTERRUPT: usize = 1 << 5;

macro_rules! read {
    ($csr:literal) => {{
        let value: usize;
        // SAFETY: reading a supervisor CSR changes nothing.
        unsafe { core::arch::asm!(concat!("csrr {}, ", $csr), out(reg) value, options(nostack)) };
        value
    }};
}

/// Applies `csrw`, `csrs` or `csrc`. Unsafe.
macro_rules! change {
    ($instruction:literal, $csr:literal, $value:expr) => {
        core::arch::asm!(concat!($instruction, " ", $csr, ", {}"), in(reg) $value, options(nostack))
    };
}

pub(crate) use {change, read};
