//! A counter that harts update without sharing a cache line, in the manner of `percpu_counter`.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI64, AtomicU64};

use super::PerCpu;
use crate::hart::Hart;

/// Each hart keeps a balance, and moves it to the total when it reaches the batch size. There is
/// no lock and no guard, so SSE handlers can count too.
pub struct BatchedCounter {
    total: AtomicI64,
    balance: &'static PerCpu<AtomicU64>,
    batch: u64,
}

impl BatchedCounter {
    pub const fn new(balance: &'static PerCpu<AtomicU64>, batch: u64) -> Self {
        Self {
            total: AtomicI64::new(0),
            balance,
            batch,
        }
    }

    pub fn add(&self, amount: i64) {
        let balance = self.balance.this_cpu();
        let mut old = balance.read();
        loop {
            let sum = old.cast_signed().wrapping_add(amount);
            let spills = sum.unsigned_abs() >= self.batch;
            // After a migration this compares with another hart's balance. If that happens to be
            // equal, the arithmetic is just as right for it.
            if balance.try_cmpxchg(&mut old, if spills { 0 } else { sum.cast_unsigned() }) {
                if spills {
                    self.total.fetch_add(sum, Relaxed);
                }
                return;
            }
        }
    }

    /// One load, off by less than a batch for each hart.
    pub fn estimate(&self) -> i64 {
        self.total.load(Relaxed)
    }

    /// Exact while no `add` is under way. Offline harts keep their balance.
    pub fn sum(&self) -> i64 {
        let balances = Hart::all().map(|hart| self.balance.on(hart).load(Relaxed).cast_signed());
        balances.fold(self.estimate(), i64::wrapping_add)
    }
}
