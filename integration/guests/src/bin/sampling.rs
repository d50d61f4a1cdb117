//! Samples a loop that has interrupts off for 90% of its instructions, by counter overflow.
//!
//! It prints how many samples were `due` (the loop's own time, without sampling, over the period),
//! how many were `taken`, and how many of those fell `inside` the interrupts-off part.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fastrand::Rng;
use test_guests::pmu::{self, Counter};
use test_guests::sse::{self, EventId, Frame};
use test_guests::{boot, csr, println, time};

test_guests::main!(main);

/// In cycles: 1 kHz at one a nanosecond.
const PERIOD: u64 = 1_000_000;
/// On average. Chance then decides only at a round's two edges: in 600 samples, the share inside
/// has a standard deviation of half a point.
const PERIODS_PER_ROUND: u64 = 10;

static COUNTER: AtomicU64 = AtomicU64::new(0);
static TAKEN: AtomicU64 = AtomicU64::new(0);
static INSIDE: AtomicU64 = AtomicU64::new(0);

fn main() {
    let rounds = boot::number("samples", 600) / PERIODS_PER_ROUND;
    let due = time::measure(|| work(rounds)) / PERIOD;

    pmu::share_snapshot().unwrap();
    let counter = Counter::new(pmu::event::CYCLES).unwrap();
    COUNTER.store(counter.0, Relaxed);
    sse::listen(EventId::PMU_OVERFLOW, sample);
    sse::unmask().unwrap();
    counter.arm(PERIOD).unwrap();
    work(rounds);
    sse::mask().unwrap();

    println!("due {due}");
    println!("taken {}", TAKEN.load(Relaxed));
    println!("inside {}", INSIDE.load(Relaxed));
}

/// Rounds vary in length, or the samples could fall in step with them.
fn work(rounds: u64) {
    let tenth = PERIOD * PERIODS_PER_ROUND / 10;
    let mut random = Rng::with_seed(1);
    for _ in 0..rounds {
        let tenth = random.u64(tenth / 2..=3 * tenth / 2);
        csr!(csrc sstatus, csr::SSTATUS_SIE);
        time::spin(9 * tenth);
        csr!(csrs sstatus, csr::SSTATUS_SIE);
        time::spin(tenth);
    }
}

fn sample(frame: &mut Frame) {
    TAKEN.fetch_add(1, Relaxed);
    INSIDE.fetch_add((frame.sstatus & csr::SSTATUS_SPIE == 0).into(), Relaxed);
    Counter(COUNTER.load(Relaxed)).reload(PERIOD);
}
