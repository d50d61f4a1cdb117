//! When a hart's next sample is to be taken.
//!
//! Samples are due on a fixed grid in time, so one that comes late shortens the next wait and the
//! rate asked for is reached. Only the hart's own sampling handler touches this state.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::boot::machine;
use crate::percpu::{hart_read, hart_write, per_cpu};
use crate::time;

/// The interrupted code is left at least this many times a sample's cost before the next.
const BREATHING_ROOM: u64 = 2;
/// The cost is the least of this many, as a host can hold up any one sample.
const COSTS_KEPT: usize = 8;
const FIXED_POINT: u64 = 1 << 16;

per_cpu! {
    /// The grid point of the coming sample.
    static DUE: AtomicU64 = AtomicU64::new(0);
    /// When it was planned, and for when.
    static PLANNED_AT: AtomicU64 = AtomicU64::new(0);
    static PLANNED_FOR: AtomicU64 = AtomicU64::new(0);
    static COSTS: [AtomicU64; COSTS_KEPT] = [const { AtomicU64::new(0) }; _];
    static TURN: AtomicU64 = AtomicU64::new(0);
    static CYCLES_PER_TICK: AtomicU64 = AtomicU64::new(0);
}

/// The next sample.
pub struct Next {
    pub at: u64,
    /// The wait until then, for a cycle counter.
    pub cycles: u64,
    /// How many grid points before it go without a sample.
    pub throttled: u64,
}

fn gigahertz() -> u64 {
    1_000_000_000 * FIXED_POINT / machine().timebase
}

pub fn first(period: u64) -> Next {
    hart_write!(CYCLES_PER_TICK, gigahertz());
    (0..COSTS_KEPT).for_each(|index| COSTS.at(index).this_cpu().write(0));
    let now = time::now();
    plan(now, now + period, now + period, 0)
}

/// Called at the end of a handler that began at `entered`.
pub fn next(period: u64, entered: u64) -> Next {
    let now = time::now();
    let cost = cost(now - entered.min(hart_read!(PLANNED_FOR)));
    learn_frequency(entered, cost);

    // Overflows that were injected come early, and must not push the grid far ahead.
    let due = hart_read!(DUE).min(now + period) + period;
    let at = due.max(now + BREATHING_ROOM * cost);
    let throttled = (at - due) / period;
    plan(now, due + throttled * period, at, throttled)
}

fn plan(now: u64, due: u64, at: u64, throttled: u64) -> Next {
    hart_write!(DUE, due);
    hart_write!(PLANNED_AT, now);
    hart_write!(PLANNED_FOR, at);
    Next {
        at,
        cycles: (at - now).saturating_mul(hart_read!(CYCLES_PER_TICK)) / FIXED_POINT,
        throttled,
    }
}

/// What delivering and handling a sample takes, given what it took this time.
fn cost(latest: u64) -> u64 {
    let turn = TURN.this_cpu().add_return(1) as usize % COSTS_KEPT;
    let costs = COSTS.on(crate::hart::Hart::this());
    costs[turn].store(latest, Relaxed);
    costs
        .iter()
        .fold(latest, |least, cost| least.min(cost.load(Relaxed)))
}

/// Nothing tells a guest how fast its cycles are, so each wait corrects the estimate a little.
fn learn_frequency(entered: u64, cost: u64) {
    let planned_at = hart_read!(PLANNED_AT);
    let (meant, took) = (hart_read!(PLANNED_FOR) - planned_at, entered - planned_at);
    // In a short wait, the time that delivery takes would pass for slow cycles.
    if took < meant || meant > 16 * cost {
        let old = hart_read!(CYCLES_PER_TICK);
        let seen = (old.saturating_mul(meant) / took.max(1)).clamp(old / 2, old * 2);
        let new = (7 * old + seen) / 8;
        hart_write!(
            CYCLES_PER_TICK,
            new.clamp(gigahertz() / 64, gigahertz() * 8)
        );
    }
}
