//! One cycle counter on each hart, through the SBI PMU extension.

use core::sync::atomic::AtomicUsize;

use spin::Once;
use vsbi::abi::pmu::{self, Function, event, start, stop};
use vsbi::abi::{Error, SbiResult};

use crate::percpu::{hart_read, hart_write, per_cpu};
use crate::{sbi, sse};

const CLOSED: usize = usize::MAX;

per_cpu! {
    static INDEX: AtomicUsize = AtomicUsize::new(CLOSED);
}

/// The alias comes first: overflows of KVM's own PMU do not leave the host's kernel.
pub fn pmu_extension() -> Option<usize> {
    static EXTENSION: Once<Option<usize>> = Once::new();
    *EXTENSION.call_once(|| sbi::first_offered(&[pmu::ALIAS_EID, pmu::EID]))
}

fn call(function: Function, arguments: [usize; 4]) -> SbiResult<usize> {
    let extension = pmu_extension().ok_or(Error::NotSupported)?;
    // SAFETY: the functions used here take no address.
    unsafe { sbi::call(extension, function as usize, arguments) }
}

/// Claims a counter on this hart.
pub fn open() -> SbiResult<()> {
    // The first three of the standard numbering are `cycle`, `time` and `instret`, which cannot overflow.
    const FIRST: usize = 3;
    let count = call(Function::NumCounters, [0; 4])?.clamp(FIRST, 64) - FIRST;
    let arguments = [FIRST, (1 << count) - 1, 0, event::CYCLES as usize];
    hart_write!(INDEX, call(Function::ConfigMatching, arguments)?);
    Ok(())
}

/// Starts the stopped counter so that it overflows after this many cycles.
pub fn start(cycles: u64) -> SbiResult<()> {
    let value = cycles.max(1).wrapping_neg() as usize;
    let arguments = [hart_read!(INDEX), 1, start::SET_VALUE as usize, value];
    call(Function::Start, arguments).map(drop)
}

/// Fails if the counter was not running.
pub fn stop() -> SbiResult<()> {
    match hart_read!(INDEX) {
        CLOSED => Err(Error::AlreadyStopped),
        index => call(Function::Stop, [index, 1, 0, 0]).map(drop),
    }
}

pub fn close() {
    let index = hart_read!(INDEX);
    if index != CLOSED {
        // An overflow between the next two steps would restart the counter or, in the other order,
        // never be cleared.
        sse::mask();
        // This frees the counter even if it reports that it was stopped already.
        let _ = call(Function::Stop, [index, 1, stop::RESET as usize, 0]);
        hart_write!(INDEX, CLOSED);
        sse::unmask();
    }
}
