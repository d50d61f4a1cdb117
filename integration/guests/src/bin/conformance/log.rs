//! The order in which handlers ran, and where.

use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use test_guests::sse::{EventId, Frame};
use test_guests::{hart, time};

static STEPS: [AtomicU64; 32] = [const { AtomicU64::new(0) }; _];
static LENGTH: AtomicUsize = AtomicUsize::new(0);

/// In hexadecimal, a step reads: 1 or 2 for entered or left, the hart, the event.
pub fn entered(event: EventId, hart: u64) -> u64 {
    1 << 36 | hart << 32 | u64::from(event.0)
}

pub fn left(event: EventId, hart: u64) -> u64 {
    entered(event, hart) + (1 << 36)
}

fn push(step: u64) {
    STEPS[LENGTH.fetch_add(1, SeqCst)].store(step, SeqCst);
}

/// A handler that logs its entry.
pub fn note(frame: &mut Frame) {
    push(entered(frame.event, hart::id()));
}

/// Logs a handler's entry and its end, around `work`.
pub fn around(frame: &mut Frame, work: impl FnOnce()) {
    note(frame);
    work();
    push(left(frame.event, hart::id()));
}

/// Checks and empties the log.
#[track_caller]
pub fn expect(expected: &[u64]) {
    let steps = STEPS.each_ref().map(|step| step.swap(0, SeqCst));
    let steps = &steps[..LENGTH.swap(0, SeqCst)];
    assert!(steps == expected, "ran {steps:x?}, not {expected:x?}");
}

/// [`expect`], for steps that another hart is yet to take.
#[track_caller]
pub fn await_steps(expected: &[u64]) {
    time::wait_until("the handlers have run", || {
        STEPS[expected.len() - 1].load(SeqCst) != 0
    });
    expect(expected);
}

pub fn has_steps() -> bool {
    LENGTH.load(SeqCst) != 0
}
