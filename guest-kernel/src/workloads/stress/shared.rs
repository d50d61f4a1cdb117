//! Per-CPU counters that tasks and SSE handlers add to at once, and that must stay exact.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use core::time::Duration;

use fastrand::Rng;

use crate::hart::Hart;
use crate::percpu::{
    BatchedCounter, Outlined, Pair, PerCpu, Refused, Word, per_cpu, this_cpu_cmpxchg128,
};
use crate::sched;
use crate::workloads::{Result, ensure};

per_cpu! {
    // Two of each, so that narrow ones have a busy neighbour in their word.
    static BYTES: [AtomicU8; 2] = [const { AtomicU8::new(0) }; _];
    static HALVES: [AtomicU16; 2] = [const { AtomicU16::new(0) }; _];
    static WORDS: [AtomicU32; 2] = [const { AtomicU32::new(0) }; _];
    static DOUBLES: [AtomicU64; 2] = [const { AtomicU64::new(0) }; _];
    /// Both halves count alike, so a torn update shows.
    static PAIR: Pair = Pair::new(0);
    static BALANCE: AtomicU64 = AtomicU64::new(0);
}

static BATCHED: BatchedCounter = BatchedCounter::new(&BALANCE, 1000);

const NAMES: [&str; 6] = ["8-bit", "16-bit", "32-bit", "64-bit", "128-bit", "batched"];
/// What each should add up to, kept with ordinary atomics.
static EXPECTED: [AtomicU64; 6] = [const { AtomicU64::new(0) }; _];

/// Handlers keep off the counters during an audit.
static AUDITING: AtomicBool = AtomicBool::new(false);
static HANDLERS_INSIDE: AtomicU64 = AtomicU64::new(0);

/// Adds a random amount to a random counter.
pub fn bump(random: &mut Rng) {
    let choice = random.u64(..) as usize;
    let (counter, amount) = ((choice >> 16) % EXPECTED.len(), (choice >> 8) as u8);
    match counter {
        0 => add(&BYTES, amount, choice),
        1 => add(&HALVES, amount, choice),
        2 => add(&WORDS, amount, choice),
        3 => add(&DOUBLES, amount, choice),
        4 if !add_to_pair(amount) => return,
        4 => {}
        _ => BATCHED.add(amount.into()),
    }
    EXPECTED[counter].fetch_add(amount.into(), Relaxed);
}

pub fn bump_from_handler(random: &mut Rng) {
    // The first test lets the count reach zero in the thickest storm.
    if !AUDITING.load(SeqCst) {
        HANDLERS_INSIDE.fetch_add(1, SeqCst);
        if !AUDITING.load(SeqCst) {
            (0..4).for_each(|_| bump(random));
        }
        HANDLERS_INSIDE.fetch_sub(1, SeqCst);
    }
}

fn add<W: Outlined>(counters: &PerCpu<[W; 2]>, amount: u8, choice: usize) {
    let counter = counters.at(choice & 1);
    if choice & 2 == 0 {
        return W::add(counter, W::narrow(amount.into()));
    }
    let mut old = W::read(counter);
    loop {
        let new = W::narrow(W::widen(old).wrapping_add(amount.into()));
        if W::try_cmpxchg(counter, &mut old, new) {
            return;
        }
    }
}

/// Fails only in a handler that has interrupted the fallback.
fn add_to_pair(amount: u8) -> bool {
    let mut old = 0;
    loop {
        assert!(old >> 64 == old & u128::from(u64::MAX), "a pair was torn");
        match this_cpu_cmpxchg128(&PAIR, old, old + u128::from(amount) * (1 << 64 | 1)) {
            Ok(()) => return true,
            Err(Refused::Found(found)) => old = found,
            Err(Refused::Busy) => return false,
        }
    }
}

fn sum<W: Word>(counters: &PerCpu<[W; 2]>) -> (u64, u64) {
    let copies = Hart::all().flat_map(|hart| counters.on(hart));
    (copies.map(W::peek).fold(0, u64::wrapping_add), W::MASK)
}

/// Checks every counter. No task may be adding.
pub fn audit() -> Result {
    AUDITING.store(true, SeqCst);
    sched::poll(Duration::MAX, || HANDLERS_INSIDE.load(SeqCst) == 0);
    let pairs = Hart::all().map(|hart| PAIR.on(hart).peek() as u64);
    let sums = [
        sum(&BYTES),
        sum(&HALVES),
        sum(&WORDS),
        sum(&DOUBLES),
        (pairs.sum(), u64::MAX),
        (BATCHED.sum().cast_unsigned(), u64::MAX),
    ];
    for ((name, (sum, mask)), expected) in NAMES.iter().zip(sums).zip(&EXPECTED) {
        let (sum, expected) = (sum & mask, expected.load(Relaxed) & mask);
        ensure!(
            sum == expected,
            "the {name} counter is {sum}, not {expected}"
        );
    }
    AUDITING.store(false, SeqCst);
    Ok(())
}
