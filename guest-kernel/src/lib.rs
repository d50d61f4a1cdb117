//! Hartbreak's built-in guest.

#![no_std]
#![cfg(target_os = "none")]

core::arch::global_asm!(
    ".section .text.start, \"ax\"",
    ".globl _start",
    "_start:",
    "li a7, {dbcn}; li a6, 0; li a0, 25; la a1, 1f; li a2, 0; ecall",
    "li a7, {srst}; li a6, 0; li a0, 0; li a1, 0; ecall",
    "1: .ascii \"Hartbreak built-in guest\\n\"",
    dbcn = const sbi_spec::dbcn::EID_DBCN,
    srst = const sbi_spec::srst::EID_SRST,
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
