//! A guest that makes work for its VMM. Every hart listens for `local-software`, and hart 0 for
//! `global-software`, which are the host's to raise. It prints `ready`, and does as `act=` says:
//!
//! | Act | Does |
//! | --- | --- |
//! | `litter` | first stores to nothing, and breaks a virtio queue, 2,000 times each |
//! | `flood` | hart 1's handler never completes; the harts after it inject in a tight loop |
//! | `soak` | each `local-software` sets off 15 more events, and harts go offline in turn |
//!
//! `global-high-ras` prints `handled N`: how many of the host's events it has seen since it booted.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use test_guests::sse::{self, EventId, Frame};
use test_guests::{boot, hart, println, time};

test_guests::main!(main);

const NOWHERE: usize = 0x6000_0000;
const VIRTIO_QUEUE_SIZE: usize = 0x1000_1038;

static HANDLED: AtomicU64 = AtomicU64::new(0);
static HARTS: AtomicU64 = AtomicU64::new(0);

fn main() {
    let (act, harts) = (boot::option("act").unwrap(), boot::harts());
    HARTS.store(harts, Relaxed);
    if act == "litter" {
        for address in [NOWHERE, VIRTIO_QUEUE_SIZE].iter().cycle().take(4000) {
            // SAFETY: neither address is RAM.
            unsafe { (*address as *mut u32).write_volatile(3) };
        }
    }
    sse::listen(EventId::GLOBAL_SOFTWARE, count);
    sse::listen(EventId::GLOBAL_LOW_RAS, |_| ());
    sse::listen(EventId::GLOBAL_HIGH_RAS, |_| {
        println!("handled {}", HANDLED.load(Relaxed))
    });
    match act {
        "soak" => soak(harts),
        "flood" => {
            hart::start_at(1, hang);
            (2..harts).for_each(|other| hart::start_at(other, flood));
        }
        _ => (),
    }
    listen(count);
    println!("ready");
    hart::idle_until(|| false);
}

fn listen(handler: sse::Handler) {
    sse::listen(EventId::LOCAL_SOFTWARE, handler);
    sse::listen(EventId::LOCAL_HIGH_RAS, |_| ());
    sse::unmask().unwrap();
}

fn count(_: &mut Frame) {
    HANDLED.fetch_add(1, Relaxed);
}

extern "C" fn hang() -> ! {
    listen(|_| hart::idle_until(|| false));
    loop {
        hart::idle_until(|| false);
    }
}

extern "C" fn flood() -> ! {
    listen(count);
    loop {
        sse::inject(EventId::LOCAL_HIGH_RAS, hart::id()).unwrap();
    }
}

fn soak(harts: u64) {
    let bring_up = |other| {
        hart::start(other);
        hart::on(other, || listen(multiply));
    };
    (1..harts).for_each(bring_up);
    listen(multiply);
    println!("ready");
    for other in (1..harts).cycle() {
        time::sleep(200 * time::MILLISECOND);
        hart::retire(other);
        time::sleep(20 * time::MILLISECOND);
        bring_up(other);
    }
}

fn multiply(frame: &mut Frame) {
    count(frame);
    let (own, next) = (hart::id(), (hart::id() + 1) % HARTS.load(Relaxed));
    for _ in 0..13 {
        sse::inject(EventId::LOCAL_HIGH_RAS, own).unwrap();
    }
    sse::inject(EventId::LOCAL_HIGH_RAS, next).unwrap();
    sse::inject(EventId::GLOBAL_LOW_RAS, own).unwrap();
}
