//! Spins in `bad_stack` with a stack or page tables that would mislead an unwinder. `case=` says how.

#![no_std]
#![no_main]

use core::arch::global_asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use test_guests::{boot, csr, println};

test_guests::main!(main);

#[repr(align(4096))]
struct Page([AtomicU64; 512]);

static ROOT: Page = Page([const { AtomicU64::new(0) }; _]);
static STACK: Page = Page([const { AtomicU64::new(0) }; _]);

global_asm!(
    "bad_stack_caller: mv s0, a0",
    "    jal bad_stack",
    "    unimp",
    "bad_stack: j bad_stack",
    ".globl bad_stack_caller",
);

unsafe extern "C" {
    fn bad_stack_caller(frame_pointer: u64) -> !;
}

fn main() {
    let (root, stack) = (&raw const ROOT as u64, &raw const STACK as u64);
    let return_address = bad_stack_caller as *const () as u64 + 2;
    // Each frame record leads to the next, and the last back to one in the middle.
    let chain = |frames: u64| {
        for (record, frame) in STACK.0.chunks(2).zip(1..=frames) {
            let outer = if frame < frames { frame + 1 } else { 2 };
            record[0].store(stack + 16 * outer, Relaxed);
            record[1].store(return_address, Relaxed);
        }
        stack + 16
    };
    let frame_pointer = match boot::option("case").unwrap() {
        "circle" => chain(3),
        "deep" => chain(256),
        "device" => 0x1000_0010,
        "odd" => chain(3) + 1,
        "tables" => {
            // The root is its own next table everywhere, but for the gigabyte that we run in.
            ROOT.0
                .iter()
                .for_each(|entry| entry.store((root >> 2) | 1, Relaxed));
            ROOT.0[2].store((0x8000_0000 >> 2) | 0xcf, Relaxed);
            csr!(csrw satp, (8 << 60) | (root >> 12));
            0x1000
        }
        other => panic!("no case {other}"),
    };
    println!("bad-stack: ready");
    // SAFETY: it never returns, and touches no memory.
    unsafe { bad_stack_caller(frame_pointer) }
}
