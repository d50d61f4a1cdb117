//! The guest of the stored snapshots, which is all assembly so that they stay tiny.
//!
//! It prints `?` from inside a handler, and waits there for a byte from the console. Then it
//! completes the event, checks two registers, prints `!` and powers off.

#![no_std]
#![no_main]

use vsbi::abi::sse::{ALIAS_EID, EventId, Function};

core::arch::global_asm!(
    r#"
    .macro sse function
    li a7, {sse}
    li a6, \function
    ecall
    .endm
    .macro put_line character
    li t0, \character
    sb t0, (s1)
    li t0, 10
    sb t0, (s1)
    .endm

    .section .text.start, "ax"
    .option arch, +d
    .globl _start
_start:
    li t0, 1 << 13      # the FPU on
    csrs sstatus, t0
    li s1, 0x10000000   # the 16550
    li s0, {event}
    fmv.d.x f7, s0
    mv a0, s0
    la a1, 2f
    sse {register}
    mv a0, s0
    sse {enable}
    sse {unmask}
    mv a0, s0
    li a1, 0
    sse {inject}

    fmv.x.d a1, f7
    xor a1, a1, s0
    xori t0, a6, {inject}
    or a1, a1, t0
    snez a1, a1         # the reason: none, or a failure
    put_line 33
1:  li a7, 0x53525354
    li a6, 0
    li a0, 0
    ecall
    j 1b

2:  put_line 63
3:  lbu t0, 5(s1)       # the line status
    andi t0, t0, 1
    beqz t0, 3b
    sse {complete}
    "#,
    sse = const ALIAS_EID,
    event = const EventId::LOCAL_SOFTWARE.0,
    register = const Function::Register as u64,
    enable = const Function::Enable as u64,
    unmask = const Function::HartUnmask as u64,
    inject = const Function::Inject as u64,
    complete = const Function::Complete as u64,
);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
