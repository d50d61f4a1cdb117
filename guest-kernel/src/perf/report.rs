//! A flat profile: samples by function.

use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use vsbi::abi::SbiResult;

use super::{Buffers, Plan, Profiler};
use crate::debug::function_at;
use crate::{sched, time};

const DRAIN_EVERY: Duration = Duration::from_millis(50);

pub struct Report {
    /// The most sampled first.
    pub functions: Vec<(&'static str, u64)>,
    pub samples: u64,
    pub lost: u64,
    pub throttled: u64,
    pub elapsed: Duration,
}

impl Report {
    /// Profiles whatever runs while the caller sleeps. `window` is called as that starts and ends.
    pub fn record(plan: Plan, duration: Duration, window: &mut dyn FnMut()) -> SbiResult<Self> {
        let mut profiler = Profiler::start(plan, Buffers::default())?;
        // Names are looked up afterwards, to keep this task out of the profile.
        let mut by_pc: Vec<(usize, u64)> = Vec::new();
        profiler.drain(&mut |_| ());
        let (start, lost, throttled) = (time::now(), profiler.lost(), profiler.throttled());
        window();
        let mut elapsed = Duration::ZERO;
        while elapsed < duration {
            sched::sleep(DRAIN_EVERY.min(duration - elapsed));
            elapsed = time::since(start);
            profiler.drain(&mut |sample| {
                tally(&mut by_pc, sample.chain.first().map_or(0, |pc| *pc), 1)
            });
        }
        window();
        let (lost, throttled) = (profiler.lost() - lost, profiler.throttled() - throttled);
        drop(profiler);

        let mut by_name = Vec::new();
        for (pc, count) in by_pc {
            tally(
                &mut by_name,
                function_at(pc).map_or("?", |(name, _)| name),
                count,
            );
        }
        let mut functions: Vec<(&str, u64)> = Vec::new();
        for (name, count) in by_name {
            functions.insert(
                functions.partition_point(|other| other.1 >= count),
                (name, count),
            );
        }
        Ok(Self {
            samples: functions.iter().map(|(_, count)| count).sum(),
            functions,
            lost,
            throttled,
            elapsed,
        })
    }

    /// The share of the functions whose names contain `part`.
    pub fn share(&self, part: &str) -> Percent {
        let matching = self
            .functions
            .iter()
            .filter(|(name, _)| name.contains(part));
        Percent::of(matching.map(|(_, count)| count).sum(), self.samples)
    }
}

/// Adds to a count in a list that is sorted by key.
fn tally<K: Ord + Copy>(counts: &mut Vec<(K, u64)>, key: K, count: u64) {
    match counts.binary_search_by_key(&key, |entry| entry.0) {
        Ok(index) => counts[index].1 += count,
        Err(index) => counts.insert(index, (key, count)),
    }
}

/// In hundredths of a percent, as the kernel has no floating point.
#[derive(Clone, Copy)]
pub struct Percent(pub u64);

impl Percent {
    pub fn of(part: u64, whole: u64) -> Self {
        Self(10_000 * part / whole.max(1))
    }
}

/// The width is that of the whole part.
impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (self.0 / 100).fmt(f)?;
        write!(f, ".{:02}", self.0 % 100)
    }
}
