//! Powers off at once. It is a Linux Image, the one format that every VMM loads.

#![no_std]
#![no_main]

core::arch::global_asm!(
    r#"
    .section .text.start, "ax"
    .option norvc
    .globl _start
_start:
    j 1f
    .word 0
    .dword 0x200000     # offset from the start of RAM
    .dword 4096         # size in memory
    .dword 0            # flags: little-endian
    .word 2, 0          # header version 0.2
    .dword 0
    .ascii "RISCV\0\0\0RSC\x05"
    .word 0

1:  li a7, 0x53525354   # system reset: shut down, for no reason
    li a6, 0
    li a0, 0
    li a1, 0
    ecall
    j 1b
    "#
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
