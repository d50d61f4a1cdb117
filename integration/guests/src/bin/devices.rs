//! Works the console and the first disk without a kernel's help. It prints `ready`, and then obeys
//! keys from the 16550:
//!
//! | Key | Action |
//! | --- | --- |
//! | `e` | echoes what follows, up to a `.` |
//! | `f` | prints 20,000 numbered lines |
//! | `w` | starts to write a sector of `w` from the last page of RAM, and prints `submitted` |
//! | `d` | waits for that request, and prints `status N` |
//! | `b` | submits a descriptor chain that loops, and prints the device's status |
//! | `r`, `q` | reboots; powers off |
//!
//! Unless `sse=no`, the `local-software` event prints `event`.
//! Registering it fails if a reboot has left it so.

#![no_std]
#![no_main]

use core::arch::asm;

use test_guests::sse::{self, EventId};
use test_guests::{boot, println, sbi};

test_guests::main!(main);

const UART: u64 = 0x1000_0000;
const DISK: u64 = 0x1000_1000;
/// RAM that nothing else uses: the descriptors, and then the rest a page apart.
const TABLE: u32 = 0x8100_0000;
const AVAIL: u32 = TABLE + 0x1000;
const USED: u32 = TABLE + 0x2000;
const HEADER: u32 = TABLE + 0x3000;
const STATUS: u32 = TABLE + 0x4000;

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
            b'w' => {
                let data = boot::ram().end - 0x1000;
                store(data, [b'w'; 512]);
                store(HEADER, [1u64, 0]);
                submit(&[
                    (HEADER.into(), 16, 1, 1),
                    (data, 512, 1, 2),
                    (STATUS.into(), 1, 2, 0),
                ]);
                println!("submitted");
            }
            b'd' => {
                while load::<u16>(USED + 2) == 0 {}
                println!("status {}", load::<u8>(STATUS));
            }
            b'b' => {
                submit(&[(HEADER.into(), 16, 1, 0)]);
                println!("device {:#x}", load::<u32>(DISK + 0x70));
            }
            b'r' => _ = sbi::call(sbi::RESET, 0, [1, 0]),
            b'q' => return,
            _ => {}
        }
    }
}
