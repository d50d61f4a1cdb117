//! Times SBI calls, events and overflow samples, and prints `NAME NANOSECONDS` for each. On a host
//! that runs one instruction a nanosecond, those are instruction counts.
//!
//! `only=NAME` runs one of them, `samples=0` leaves out those that need the PMU, and `rounds=N`
//! sets how many are averaged. Every further hart listens for the event too, and idles.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use test_guests::csr::{self, TrapState};
use test_guests::pmu::{self, Counter};
use test_guests::sse::{self, Attribute, EventId, Frame};
use test_guests::{boot, hart, println, sbi, time};

test_guests::main!(main);

/// Cycles between samples: several times what one costs.
const PERIOD: u64 = 400_000;
const NEVER: u64 = 1 << 40;

static HANDLED: AtomicU64 = AtomicU64::new(0);
static COUNTER: AtomicU64 = AtomicU64::new(0);

fn main() {
    for other in 1..boot::harts() {
        hart::start(other);
        hart::on(other, listen);
    }
    listen();
    // A kernel's usual state: interrupts on, as the last `sret` left them.
    TrapState {
        sepc: sse::entry_pc(),
        sstatus: csr::SSTATUS_SIE | csr::SSTATUS_SPIE,
    }
    .write();

    let rounds = boot::number("rounds", 5000);
    let report = |name, cost: &dyn Fn(u64) -> u64| {
        if boot::option("only").is_none_or(|only| only == name) {
            cost(rounds / 10 + 1);
            println!("{name} {}", cost(rounds));
        }
    };
    report("base-call", &|rounds| {
        average(rounds, || assert!(sbi::call(sbi::BASE, 0, []).is_ok()))
    });
    report("sse-call", &|rounds| {
        average(rounds, || read_a6_and_a7(EventId::LOCAL_SOFTWARE))
    });
    report("self-inject", &self_inject);
    if boot::number("samples", 1) != 0 {
        pmu::share_snapshot().unwrap();
        COUNTER.store(Counter::new(pmu::event::CYCLES).unwrap().0, Relaxed);
        report("overflow", &|rounds| overflow(rounds.div_ceil(25)));
        report("linux-sample", &|rounds| linux_sample(rounds.div_ceil(25)));
    }
}

fn listen() {
    sse::listen(EventId::LOCAL_SOFTWARE, count);
    sse::unmask().unwrap();
}

fn count(_: &mut Frame) {
    HANDLED.fetch_add(1, Relaxed);
}

fn counter() -> Counter {
    Counter(COUNTER.load(Relaxed))
}

fn read_a6_and_a7(event: EventId) {
    sse::read::<2>(event, Attribute::InterruptedA6).unwrap();
}

fn average(rounds: u64, work: impl Fn()) -> u64 {
    time::measure(|| (0..rounds).for_each(|_| work())) / rounds
}

fn self_inject(rounds: u64) -> u64 {
    let cost = average(rounds, || sse::inject(EventId::LOCAL_SOFTWARE, 0).unwrap());
    assert_eq!(HANDLED.swap(0, Relaxed), rounds);
    cost
}

/// The time that each overflow adds to spinning for some `nanoseconds` after each of `starts` starts of
/// the counter.
fn cost_of_sampling(handler: sse::Handler, starts: u64, nanoseconds: u64) -> u64 {
    // A hart may run more than one instruction a nanosecond.
    let probes = (0..5).map(|_| time::measure(|| time::spin(PERIOD)));
    let instructions = nanoseconds * PERIOD / probes.fold(PERIOD, u64::min);
    let time_with = |period| {
        let once = |_| {
            counter().arm(period).unwrap();
            let time = time::measure(|| time::spin(instructions));
            counter().stop(0).unwrap();
            time
        };
        (0..starts).map(once).sum::<u64>()
    };
    sse::listen(EventId::PMU_OVERFLOW, handler);
    let (quiet, sampled) = (time_with(NEVER), time_with(PERIOD));
    sse::forget(EventId::PMU_OVERFLOW);
    let samples = HANDLED.swap(0, Relaxed);
    assert_ne!(samples, 0, "no overflow arrived");
    sampled.saturating_sub(quiet) / samples
}

/// From the overflow through an empty handler and back. The counter stops before a second period
/// is over, as a profiler's does.
fn overflow(rounds: u64) -> u64 {
    cost_of_sampling(count, rounds, PERIOD * 3 / 2)
}

/// The same with the calls that Linux's handler makes: attribute read, counter stop and restart.
fn linux_sample(rounds: u64) -> u64 {
    let handler = |frame: &mut Frame| {
        read_a6_and_a7(frame.event);
        counter().reload(PERIOD);
        count(frame);
    };
    cost_of_sampling(handler, 1, rounds * PERIOD)
}
