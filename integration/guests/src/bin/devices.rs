//! Works the console and the first disk without a kernel's help. It prints `ready`, and then obeys
//! keys from the 16550:
//!
//! | Key | Action |
//! | --- | --- |
//! | `e` | echoes what follows, up to a `.` |
//! | `f` | prints 20,000 numbered lines |
//! | `w` | starts to write a sector of `w` from the last page of RAM, and prints `submitted` |
//! | `W` | the same with 64 KiB from elsewhere |
//! | `x` | prints `resetting`, resets the disk, fills both buffers with `x`, and prints `reused` |
//! | `d` | waits for that request, and prints `status N` |
//! | `b` | submits a descriptor chain that loops, and prints the device's status |
//! | `s` | stores the number `finisher=` to the test finisher, and then `!` to the 16550 |
//! | `g` | has hart 1 listen for a new generation ID, prints `listening`, and at the change whether hart 1 has handled it |
//! | `r`, `q` | reboots; powers off |
//!
//! Unless `sse=no`, the `local-software` event prints `event`.
//! Registering it fails if a reboot has left it so.

#![no_std]
#![no_main]

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use test_guests::sse::{self, EventId};
use test_guests::{boot, hart, println, sbi, time};

test_guests::main!(main);

const FINISHER: u64 = 0x10_0000;
const GENERATION_ID: u64 = 0x10_3000;
const PLIC: u64 = 0xc00_0000;
const APLIC: u64 = 0xd00_0000;
const UART: u64 = 0x1000_0000;
const DISK: u64 = 0x1000_1000;
/// RAM that nothing else uses: the descriptors, and then the rest a page apart.
const TABLE: u32 = 0x8100_0000;
const AVAIL: u32 = TABLE + 0x1000;
const USED: u32 = TABLE + 0x2000;
const HEADER: u32 = TABLE + 0x3000;
const STATUS: u32 = TABLE + 0x4000;
const LARGE: Range<u64> = 0x8101_0000..0x8102_0000;

static LISTENING: AtomicBool = AtomicBool::new(false);
static HANDLED: AtomicBool = AtomicBool::new(false);

fn load<T>(address: impl Into<u64>) -> T {
    // SAFETY: callers pass device registers, or RAM that holds no Rust object.
    unsafe { (address.into() as *const T).read_volatile() }
}

fn store<T>(address: impl Into<u64>, value: T) {
    // SAFETY: as above. The fence orders the store after all that came before it.
    unsafe {
        asm!("fence");
        (address.into() as *mut T).write_volatile(value);
    }
}

fn key() -> u8 {
    while load::<u8>(UART + 5) & 1 == 0 {}
    load(UART)
}

/// Resets the disk, and gives it one chain. A descriptor is an address, a length, flags and a link.
fn submit(chain: &[(u64, u64, u64, u64)]) {
    let negotiate = [(0x70, 0), (0x70, 3), (0x24, 1), (0x20, 1), (0x70, 11)];
    let queue = [
        (0x38, 4),
        (0x80, TABLE),
        (0x90, AVAIL),
        (0xa0, USED),
        (0x44, 1),
        (0x70, 15),
    ];
    store(AVAIL, 0u64);
    store(USED, 0u64);
    for (register, value) in negotiate.into_iter().chain(queue) {
        store::<u32>(DISK + register, value);
    }
    for (at, &(address, length, flags, next)) in (TABLE..).step_by(16).zip(chain) {
        store(at, [address, length | flags << 32 | next << 48]);
    }
    store(AVAIL + 2, 1u16);
    store(DISK + 0x50, 0u32);
}

fn small() -> Range<u64> {
    let start = boot::ram().end - 0x1000;
    start..start + 512
}

fn fill(buffer: Range<u64>, byte: u8) {
    buffer
        .step_by(8)
        .for_each(|at| store(at, u64::from_ne_bytes([byte; 8])));
}

fn write(buffer: Range<u64>) {
    fill(buffer.clone(), b'w');
    store(HEADER, [1u64, 0]);
    submit(&[
        (HEADER.into(), 16, 1, 1),
        (buffer.start, buffer.end - buffer.start, 1, 2),
        (STATUS.into(), 1, 2, 0),
    ]);
    println!("submitted");
}

/// Hart 1's slow handler of interrupt 9, from the APLIC if `aia=yes` and else from the PLIC.
extern "C" fn follow_generations() -> ! {
    const EXTERNAL: u64 = 1 << 9;
    const CLAIM: u64 = PLIC + 0x20_3004;
    let has_aia = boot::option("aia") == Some("yes");
    if has_aia {
        let registers = [
            (4 * 9, 4),
            (0x3000 + 4 * 9, 1 << 18 | 1),
            (0x1edc, 9),
            (0, 0x104),
        ];
        for (offset, value) in registers {
            store::<u32>(APLIC + offset, value);
        }
        for (select, value) in [(0x70, 1), (0xc0, 2)] {
            // SAFETY: `siselect` and `sireg` only set up this hart's interrupt file.
            unsafe { asm!("csrw 0x150, {}", "csrw 0x151, {}", in(reg) select, in(reg) value) };
        }
    } else {
        store::<u32>(PLIC + 4 * 9, 1);
        store::<u32>(PLIC + 0x2180, 1 << 9);
    }
    load::<u64>(GENERATION_ID);
    LISTENING.store(true, SeqCst);
    loop {
        time::wait_for_interrupt(EXTERNAL);
        let claimed = if has_aia {
            let top: u64;
            // SAFETY: `stopei` only claims an interrupt.
            unsafe { asm!("csrrw {}, 0x15c, zero", out(reg) top) };
            top
        } else {
            load::<u32>(CLAIM).into()
        };
        if claimed != 0 {
            load::<u64>(GENERATION_ID);
            time::sleep(50 * time::MILLISECOND);
            HANDLED.store(true, SeqCst);
            if !has_aia {
                store::<u32>(CLAIM, 9);
            }
        }
    }
}

fn main() {
    if boot::option("sse") != Some("no") {
        sse::listen(EventId::LOCAL_SOFTWARE, |_| println!("event"));
        sse::unmask().unwrap();
    }
    println!("ready");
    loop {
        match key() {
            b'e' => core::iter::repeat_with(key)
                .take_while(|&key| key != b'.')
                .for_each(|key| store(UART, key)),
            b'f' => (0..20_000).for_each(|line| println!("{line:050}")),
            b'w' => write(small()),
            b'W' => write(LARGE),
            b'x' => {
                println!("resetting");
                store(DISK + 0x70, 0u32);
                fill(small(), b'x');
                fill(LARGE, b'x');
                println!("reused");
            }
            b's' => {
                let value = u32::try_from(boot::number("finisher", 0)).unwrap();
                store(FINISHER, value);
                store(UART, b'!');
            }
            b'd' => {
                while load::<u16>(USED + 2) == 0 {}
                println!("status {}", load::<u8>(STATUS));
            }
            b'b' => {
                submit(&[(HEADER.into(), 16, 1, 0)]);
                println!("device {:#x}", load::<u32>(DISK + 0x70));
            }
            b'g' => {
                hart::start_at(1, follow_generations);
                time::wait_until("hart 1 listens", || LISTENING.load(SeqCst));
                let old = load::<u64>(GENERATION_ID + 8);
                println!("listening");
                while load::<u64>(GENERATION_ID + 8) == old {}
                println!("handled: {}", HANDLED.load(SeqCst));
            }
            b'r' => _ = sbi::call(sbi::RESET, 0, [1, 0]),
            b'q' => return,
            _ => {}
        }
    }
}
