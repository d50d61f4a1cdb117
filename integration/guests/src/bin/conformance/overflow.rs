//! Counter overflows, which arrive as an SSE event.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use test_guests::pmu::{self, Counter, Function, SNAPSHOT, stop};
use test_guests::sse::{self, EventId};
use test_guests::{hart, time};

use crate::counters::{cycles, free_all, second_event};
use crate::log::{self, entered, left};

checks! {
    portable:;
    ours:
        an_overflow_comes_once_and_the_counter_goes_on,
        the_snapshot_names_the_counter,
        it_comes_to_the_counters_own_hart,
        it_waits_while_unregistered,
        it_waits_while_disabled,
        it_waits_while_masked,
        it_waits_while_its_handler_runs,
        stopping_the_counter_takes_it_back,
        stopping_another_counter_does_not,
        a_stopped_counter_never_overflows,
}

const OVERFLOW: EventId = EventId::PMU_OVERFLOW;
const PERIOD: u64 = 1_000_000;
const NEVER: u64 = 1 << 50;

/// Works, since an idle hart need not count cycles, until `condition` holds.
#[track_caller]
fn work_until(what: &str, mut condition: impl FnMut() -> bool) {
    time::wait_until(what, || {
        time::spin(PERIOD);
        condition()
    });
}

#[track_caller]
fn work_until_pending() {
    work_until("the overflow is pending", || sse::pending(OVERFLOW));
}

/// Makes no call that the VMM sees, so the overflow has to interrupt the hart.
#[track_caller]
fn work_until_handled() {
    work_until("the overflow is handled", log::has_steps);
    log::await_steps(&[entered(OVERFLOW, hart::id())]);
}

fn second_counter() -> Counter {
    Counter::new(second_event()).unwrap()
}

fn armed(period: u64) -> Counter {
    let counter = cycles();
    counter.arm(period).unwrap();
    counter
}

fn an_overflow_comes_once_and_the_counter_goes_on() {
    sse::listen(OVERFLOW, log::note);
    let counter = armed(PERIOD);
    work_until_handled();
    assert!(counter.read() < NEVER, "the event came before the overflow");
    work_until("more periods have passed", || {
        (5 * PERIOD..NEVER).contains(&counter.read())
    });
    free_all();
}

fn the_snapshot_names_the_counter() {
    static BITMAP: AtomicU64 = AtomicU64::new(0);
    pmu::share_snapshot().unwrap();
    sse::listen(OVERFLOW, |frame| {
        pmu::call(Function::Stop, [0, pmu::all(), stop::TAKE_SNAPSHOT]).unwrap();
        BITMAP.store(SNAPSHOT.overflowed.load(Relaxed), Relaxed);
        log::note(frame);
    });
    let (first, second) = (cycles(), second_counter());
    for (slow, fast) in [(first, second), (second, first)] {
        slow.arm(NEVER).unwrap();
        fast.arm(PERIOD).unwrap();
        work_until_handled();
        assert_eq!(BITMAP.load(Relaxed), 1 << fast.0);
    }
    free_all();
}

fn it_comes_to_the_counters_own_hart() {
    sse::listen(OVERFLOW, log::note);
    hart::on(2, || {
        sse::listen(OVERFLOW, log::note);
        armed(PERIOD);
        work_until_handled();
        free_all();
    });
}

/// Overflows while something is in the way, then calls `release`, which must enter the handler.
#[track_caller]
fn overflow_until(release: impl FnOnce()) {
    armed(PERIOD);
    work_until_pending();
    log::expect(&[]);
    release();
    log::expect(&[entered(OVERFLOW, 0)]);
    free_all();
}

fn it_waits_while_unregistered() {
    overflow_until(|| sse::listen(OVERFLOW, log::note));
}

fn it_waits_while_disabled() {
    sse::listen(OVERFLOW, log::note);
    sse::disable(OVERFLOW).unwrap();
    overflow_until(|| sse::enable(OVERFLOW).unwrap());
}

fn it_waits_while_masked() {
    sse::listen(OVERFLOW, log::note);
    sse::mask().unwrap();
    overflow_until(|| {
        // Linux does this around every perf operation.
        sse::disable(OVERFLOW).unwrap();
        sse::enable(OVERFLOW).unwrap();
        sse::unmask().unwrap();
    });
}

fn it_waits_while_its_handler_runs() {
    static FIRST: AtomicBool = AtomicBool::new(true);
    sse::listen(OVERFLOW, |frame| {
        log::around(frame, || {
            if FIRST.swap(false, Relaxed) {
                second_counter().arm(PERIOD).unwrap();
                work_until_pending();
            }
        });
    });
    armed(PERIOD);
    work_until("the overflow is handled", log::has_steps);
    log::expect([[entered(OVERFLOW, 0), left(OVERFLOW, 0)]; 2].as_flattened());
    free_all();
}

fn stopping_the_counter_takes_it_back() {
    pmu::share_snapshot().unwrap();
    let counter = armed(PERIOD);
    work_until_pending();
    assert!(counter.stop_and_look());
    assert!(!sse::pending(OVERFLOW));
    sse::listen(OVERFLOW, log::note);
    counter.arm(NEVER).unwrap();
    assert!(!counter.stop_and_look(), "a start clears the overflow bit");
    free_all();
}

fn stopping_another_counter_does_not() {
    let other = second_counter();
    other.arm(NEVER).unwrap();
    overflow_until(|| {
        other.stop(0).unwrap();
        sse::listen(OVERFLOW, log::note);
    });
}

fn a_stopped_counter_never_overflows() {
    let counter = armed(20 * PERIOD);
    counter.stop(0).unwrap();
    sse::listen(OVERFLOW, log::note);
    let clock = second_counter();
    clock.start(0, 0).unwrap();
    work_until("its time has passed", || clock.read() > 40 * PERIOD);
    free_all();
}
