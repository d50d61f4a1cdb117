//! Raw SBI calls, and the extensions that KVM serves itself.

use core::arch::asm;

use vsbi::abi::{self, SbiResult};

pub const BASE: u64 = 0x10;
pub const BASE_PROBE: u64 = 3;
pub const CONSOLE: u64 = 0x4442_434e;
pub const HSM: u64 = 0x48_534d;
pub const IPI: u64 = 0x73_5049;
pub const RESET: u64 = 0x5352_5354;
pub const TIMER: u64 = 0x5449_4d45;

/// Makes a call; the arguments that are left out are zero.
#[inline]
pub fn call<const N: usize>(extension: u64, function: u64, given: [u64; N]) -> SbiResult {
    let mut a = [0; 5];
    a[..N].copy_from_slice(&given);
    // SAFETY: a call keeps all registers but a0 and a1, and writes only memory that it is handed.
    unsafe {
        asm!(
            "ecall",
            inout("a0") a[0], inout("a1") a[1], in("a2") a[2], in("a3") a[3], in("a4") a[4],
            in("a6") function, in("a7") extension,
        );
    }
    abi::decode([a[0], a[1]])
}

pub fn offered(extension: u64) -> bool {
    call(BASE, BASE_PROBE, [extension]) != Ok(0)
}

/// The ID to use for the extension whose standard ID is given, as the command line's `option` says.
pub(crate) fn choose(option: &str, standard: u64) -> u64 {
    let alias = standard | abi::ALIAS_BIT;
    match crate::boot::option(option) {
        Some("alias") => alias,
        Some("standard") => standard,
        Some(other) => panic!("{option}={other}: use alias or standard"),
        None if offered(alias) => alias,
        None => standard,
    }
}

pub fn power_off(failed: bool) -> ! {
    loop {
        let _ = call(RESET, 0, [0, failed.into()]);
    }
}
