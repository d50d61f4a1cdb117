//! Calls to the SBI implementation, which is KVM with Hartbreak behind it, or firmware.

use core::arch::asm;

use sbi_spec::{base, dbcn, hsm, spi, srst, time};
use vsbi::abi::{self, SbiResult};

use crate::hart::Hart;

/// Makes a call. Arguments that are left out are zero.
///
/// # Safety
/// Every address among the arguments must be fit for what the function does with it.
#[inline]
pub unsafe fn call<const N: usize>(
    extension: usize,
    function: usize,
    arguments: [usize; N],
) -> SbiResult<usize> {
    let argument = |index| arguments.get(index).copied().unwrap_or(0);
    let (error, value): (usize, usize);
    // SAFETY: the SBI preserves every other register, and the caller vouches for memory.
    unsafe {
        asm!(
            "ecall",
            inlateout("a0") argument(0) => error,
            inlateout("a1") argument(1) => value,
            in("a2") argument(2),
            in("a3") argument(3),
            in("a4") argument(4),
            in("a6") function,
            in("a7") extension,
            options(nostack),
        );
    }
    abi::decode([error as u64, value as u64]).map(|value| value as usize)
}

/// The first of these extensions that is offered.
pub fn first_offered(extensions: &[u64]) -> Option<usize> {
    extensions.iter().map(|&id| id as usize).find(|&id| {
        // SAFETY: no addresses.
        unsafe { call(base::EID_BASE, base::PROBE_EXTENSION, [id]) }.unwrap_or(0) != 0
    })
}

/// Returns how many of the bytes were written.
pub fn console_write(bytes: &[u8]) -> SbiResult<usize> {
    let arguments = [bytes.len(), bytes.as_ptr() as usize];
    // SAFETY: the call only reads the slice.
    unsafe { call(dbcn::EID_DBCN, dbcn::CONSOLE_WRITE, arguments) }
}

pub fn set_timer(deadline: u64) {
    // SAFETY: no addresses.
    unsafe { call(time::EID_TIME, time::SET_TIMER, [deadline as usize]) }.expect("SBI timer");
}

pub fn send_ipi(hart: Hart) {
    // SAFETY: no addresses. A hart that has just stopped needs no interrupt, so errors are moot.
    let _ = unsafe { call(spi::EID_SPI, spi::SEND_IPI, [1, hart.id()]) };
}

pub fn hart_is_stopped(hart: Hart) -> bool {
    // SAFETY: no addresses.
    let state = unsafe { call(hsm::EID_HSM, hsm::HART_GET_STATUS, [hart.id()]) };
    state == Ok(hsm::hart_state::STOPPED)
}

/// Returns only if the machine cannot power off.
pub fn shut_down(reason: u32) {
    let arguments = [srst::RESET_TYPE_SHUTDOWN as usize, reason as usize];
    // SAFETY: no addresses.
    let _ = unsafe { call(srst::EID_SRST, srst::SYSTEM_RESET, arguments) };
}
