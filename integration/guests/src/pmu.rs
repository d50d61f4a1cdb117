//! PMU calls, and sampling as Linux's driver does it.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use vsbi::abi::SbiResult;
pub use vsbi::abi::pmu::{Function, config, event, info, start, stop};

use crate::sbi;

pub(crate) static EXTENSION: AtomicU64 = AtomicU64::new(0);

#[repr(C, align(4096))]
pub struct Snapshot {
    pub overflowed: AtomicU64,
    pub values: [AtomicU64; 64],
}

/// One page is enough: only one hart of a guest takes snapshots.
pub static SNAPSHOT: Snapshot = Snapshot {
    overflowed: AtomicU64::new(0),
    values: [const { AtomicU64::new(0) }; _],
};

#[inline]
pub fn call<const N: usize>(function: Function, arguments: [u64; N]) -> SbiResult {
    sbi::call(EXTENSION.load(Relaxed), function as u64, arguments)
}

/// The mask of all counters.
pub fn all() -> u64 {
    u64::MAX >> (64 - call(Function::NumCounters, []).unwrap())
}

pub fn share_snapshot() -> SbiResult {
    call(Function::SetSnapshot, [&raw const SNAPSHOT as u64])
}

/// A counter's index. Calls name it as the base of a set of one, so it is first in the snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counter(pub u64);

impl Counter {
    /// Configures any free counter, zeroed and stopped.
    pub fn new(event: u64) -> SbiResult<Self> {
        call(
            Function::ConfigMatching,
            [0, all(), config::CLEAR_VALUE, event],
        )
        .map(Self)
    }

    /// Starts it so that it overflows after `period` counts.
    pub fn arm(self, period: u64) -> SbiResult {
        self.start(start::SET_VALUE, period.wrapping_neg())
    }

    pub fn start(self, flags: u64, value: u64) -> SbiResult {
        call(Function::Start, [self.0, 1, flags, value])
    }

    pub fn stop(self, flags: u64) -> SbiResult {
        call(Function::Stop, [self.0, 1, flags])
    }

    #[track_caller]
    pub fn read(self) -> u64 {
        call(Function::FirmwareRead, [self.0]).unwrap()
    }

    /// Stops it, and says whether the snapshot shows it as overflowed.
    #[track_caller]
    pub fn stop_and_look(self) -> bool {
        self.stop(stop::TAKE_SNAPSHOT).unwrap();
        SNAPSHOT.overflowed.load(Relaxed) & 1 != 0
    }

    /// What an overflow handler does to get the next sample after `period` counts.
    pub fn reload(self, period: u64) {
        assert!(self.stop_and_look(), "an event came without an overflow");
        SNAPSHOT.values[0].store(period.wrapping_neg(), Relaxed);
        self.start(start::FROM_SNAPSHOT, 0).unwrap();
    }
}
