//! Stands still for the host to inject events at, with something in the way on most harts.
//! It prints `ready`, and then `EVENT on HART` from each handler.
//!
//! | Hart | State |
//! | --- | --- |
//! | 0 | listens for all seven events; counters 0 and 1 run, and never overflow |
//! | 1 | `local-software` is unregistered |
//! | 2 | `local-software` is disabled |
//! | 3 | masked; `global-low-ras` prefers it |
//! | 4 | its `local-software` handler does not complete |
//! | 5 | never started |
//! | 6 | listened for `local-software`, and then stopped |
//!
//! `global-high-ras` clears the way on harts 1 to 4, after which it prints `released`.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use test_guests::pmu::{self, Counter, SNAPSHOT};
use test_guests::sse::{self, EventId, Frame};
use test_guests::{hart, println};

test_guests::main!(main);

const LOCAL: EventId = EventId::LOCAL_SOFTWARE;

static RELEASED: AtomicBool = AtomicBool::new(false);

fn main() {
    pmu::share_snapshot().unwrap();
    for _ in 0..2 {
        Counter::new(pmu::event::CYCLES)
            .unwrap()
            .arm(1 << 60)
            .unwrap();
    }
    for other in [1, 2, 3, 4, 6] {
        hart::start(other);
        hart::on(other, prepare);
    }
    hart::retire(6);
    for event in sse::EVENTS {
        let owner = if event == EventId::GLOBAL_LOW_RAS {
            3
        } else {
            0
        };
        hart::on(owner, || sse::listen(event, handler));
    }
    sse::unmask().unwrap();
    println!("ready");

    hart::idle_until(|| RELEASED.load(SeqCst));
    hart::on(1, || sse::listen(LOCAL, handler));
    hart::on(2, || sse::enable(LOCAL)).unwrap();
    hart::on(3, sse::unmask).unwrap();
    hart::on(4, || ());
    println!("released");
    hart::idle_until(|| false);
}

fn prepare() {
    match hart::id() {
        1 => (),
        2 => sse::register(LOCAL, handler).unwrap(),
        _ => sse::listen(LOCAL, handler),
    }
    if hart::id() != 3 {
        sse::unmask().unwrap();
    }
}

fn handler(frame: &mut Frame) {
    println!("{} on {}", frame.event, hart::id());
    match frame.event {
        LOCAL if hart::id() == 4 => {
            hart::idle_until(|| RELEASED.load(SeqCst));
            // The wake-up was meant for the code that this handler interrupted.
            hart::wake(4);
        }
        EventId::GLOBAL_HIGH_RAS => {
            RELEASED.store(true, SeqCst);
            hart::wake(0);
        }
        EventId::PMU_OVERFLOW => {
            pmu::call(pmu::Function::Stop, [0, 0b11, pmu::stop::TAKE_SNAPSHOT]).unwrap();
            println!("overflowed {:#04b}", SNAPSHOT.overflowed.load(SeqCst));
            pmu::call(pmu::Function::Start, [0, 0b11]).unwrap();
        }
        _ => (),
    }
}
