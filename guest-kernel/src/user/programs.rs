//! The user programs. The linker refuses any reference from them to the kernel's code or constants.

use core::arch::{asm, naked_asm};
use core::mem::MaybeUninit;

use super::{EXIT, READ, WRITE};
use crate::mm::PAGE;

/// The size of a hackbench message, and how many tasks stand on each side of a group.
pub const MESSAGE: usize = 100;
pub const GROUP: usize = 20;

#[inline(always)]
fn transfer<const N: usize>(call: usize, pipe: usize, buffer: &mut MaybeUninit<[u8; N]>) -> usize {
    let count;
    // SAFETY: the kernel touches the buffer and `a0`, and nothing else.
    unsafe {
        asm!("ecall", inlateout("a0") pipe => count, in("a1") buffer, in("a2") N, in("a7") call);
    }
    count
}

#[inline(always)]
fn exit(status: usize) -> ! {
    // SAFETY: the call does not return.
    unsafe { asm!("ecall", in("a0") status, in("a7") EXIT, options(noreturn)) }
}

/// Passes bytes from pipe 0 to pipe 1 until either is closed, and exits with their number.
#[unsafe(link_section = ".user")]
pub extern "C" fn relay(_: usize) -> ! {
    let (mut byte, mut count) = (MaybeUninit::<[u8; 1]>::uninit(), 0);
    while transfer(READ, 0, &mut byte) == 1 && transfer(WRITE, 1, &mut byte) == 1 {
        count += 1;
    }
    exit(count)
}

/// Waits for the pipe after the group's to close, then writes `rounds` messages to each of those.
#[unsafe(link_section = ".user")]
pub extern "C" fn sender(rounds: usize) -> ! {
    let (mut message, mut sent) = (MaybeUninit::<[u8; MESSAGE]>::uninit(), 0);
    transfer(READ, GROUP, &mut message);
    for _ in 0..rounds {
        for pipe in 0..GROUP {
            sent += transfer(WRITE, pipe, &mut message);
        }
    }
    exit(sent)
}

/// Reads that many bytes from pipe 0, and exits with the number that it got.
#[unsafe(link_section = ".user")]
pub extern "C" fn receiver(bytes: usize) -> ! {
    let (mut message, mut received) = (MaybeUninit::<[u8; MESSAGE]>::uninit(), 0);
    while received < bytes {
        received += transfer(READ, 0, &mut message);
    }
    exit(received)
}

/// Reads a word at this address, and exits with it.
#[unsafe(naked)]
#[unsafe(link_section = ".user")]
pub extern "C" fn load(address: usize) -> ! {
    naked_asm!("ld a0, (a0)", "li a7, {EXIT}", "ecall", EXIT = const EXIT)
}

/// Gives every register a value of its own, `sp`, `gp` and `tp` too, and checks them `rounds` times.
/// Exits with zero, or with the number of a register that changed.
#[unsafe(naked)]
#[unsafe(link_section = ".user")]
pub extern "C" fn check_registers(rounds: usize) -> ! {
    naked_asm!(
        ".macro CHECKED what",
        ".irp n, 1,2,3,4,6,7,8,9,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
        "\\what \\n",
        ".endr",
        ".endm",
        ".macro FILL n",
        "li x\\n, -61 * \\n",
        ".endm",
        ".macro COMPARE n",
        "li a0, \\n",
        "addi x\\n, x\\n, 61 * \\n",
        "bnez x\\n, 2f",
        "FILL \\n",
        ".endm",
        "mv t0, a0",
        "CHECKED FILL",
        "1: CHECKED COMPARE",
        "addi t0, t0, -1",
        "bnez t0, 1b",
        "li a0, 0",
        "2: li a7, {EXIT}",
        "ecall",
        EXIT = const EXIT,
    )
}

/// What [`below_a_hole`] leaves at the top of its stack, and how far that is from the absent page.
pub const STACK_MARK: usize = 0x5a5;
pub const STACK_BEFORE_HOLE: usize = 64;

/// Calls [`below_a_hole`] and writes to pipe 0, again and again until that is closed.
#[unsafe(link_section = ".user")]
pub extern "C" fn sparse_stack(spins: usize) -> ! {
    let mut nothing = MaybeUninit::<[u8; 1]>::uninit();
    loop {
        below_a_hole(spins);
        if transfer(WRITE, 0, &mut nothing) != 1 {
            exit(0);
        }
    }
}

/// Spins with `sp` just below a page that it has never touched.
#[unsafe(naked)]
#[unsafe(link_section = ".user")]
pub extern "C" fn below_a_hole(spins: usize) {
    naked_asm!(
        "addi sp, sp, -16",
        "sd ra, 8(sp)",
        "sd s0, 0(sp)",
        "addi s0, sp, 16",
        "li t0, -{PAGE}",
        "and t1, sp, t0",
        "add t1, t1, t0",
        "li t0, {MARK}",
        "sd t0, -{BEFORE}(t1)",
        "addi sp, t1, -{BEFORE}",
        "1: addi a0, a0, -1",
        "bnez a0, 1b",
        "mv sp, s0",
        "ld s0, -16(sp)",
        "ret",
        PAGE = const PAGE,
        MARK = const STACK_MARK,
        BEFORE = const STACK_BEFORE_HOLE,
    )
}
