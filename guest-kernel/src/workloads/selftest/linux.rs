//! The cases of the self-test in Linux's SSE series.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use vsbi::abi::sse::{Attribute, EventId, State, status};

use super::Needs::Nothing;
use super::{INJECTIONS, Test, eventually, expect_eq, handle};
use crate::hart::Hart;
use crate::percpu::{Word, hart_read, hart_write, per_cpu};
use crate::perf::{Plan, Route, Sampler};
use crate::workloads::Result;
use crate::{sched, sse};

pub const TESTS: &[Test] = &[
    Test(
        "linux/inject-each-event-on-each-hart",
        Nothing,
        inject_everything,
    ),
    Test("linux/priority-rising", Nothing, || {
        chain(Ids::Rising, |step| 100 - step, true)
    }),
    Test("linux/priority-falling", Nothing, || {
        chain(Ids::Falling, |step| step, false)
    }),
    Test("linux/priority-equal-ids-falling", Nothing, || {
        chain(Ids::Falling, |_| 7, true)
    }),
    Test("linux/priority-equal-ids-rising", Nothing, || {
        chain(Ids::Rising, |_| 7, false)
    }),
    Test("linux/stress-empty-handler", Nothing, || stress(1, || ())),
    Test("linux/stress-one-call", Nothing, || stress(1, ask_state)),
    Test("linux/stress-three-calls", Nothing, || {
        stress(1, || (0..3).for_each(|_| ask_state()))
    }),
    Test("linux/stress-ten-self-injections", Nothing, || {
        stress(11, inject_again)
    }),
];

const LOCAL: EventId = EventId::LOCAL_SOFTWARE;

per_cpu! {
    static RAISED: AtomicU64 = AtomicU64::new(0);
    static HANDLED: AtomicU64 = AtomicU64::new(0);
}

/// In the order of their IDs.
fn injectable() -> Vec<EventId> {
    let allows = |[bits]: [usize; 1]| bits as u64 & status::INJECTABLE != 0;
    sse::offered()
        .filter(|&id| sse::read(id, Attribute::Status).is_ok_and(allows))
        .collect()
}

/// Each hart injects into itself, and one more comes from its neighbour.
fn inject_everything() -> Result {
    for id in injectable() {
        let event = handle(id, 0, |_| HANDLED.this_cpu().add(1))?;
        for hart in Hart::all() {
            if id.is_global() {
                event.prefer(hart)?;
            }
            let (handled, count) = (HANDLED.on(hart), INJECTIONS.load(Relaxed) as u64);
            handled.poke(0);
            sched::run_on(hart, || -> Result {
                for done in 1..=count {
                    sse::inject(id, hart)?;
                    expect_eq!(handled.peek(), done);
                }
                Ok(())
            })?;
            sched::run_on(hart.next(), || sse::inject(id, hart))?;
            eventually("an event from another hart", || handled.peek() == count + 1)?;
        }
    }
    Ok(())
}

#[derive(PartialEq)]
enum Ids {
    Rising,
    Falling,
}

/// Each event's handler injects the next, which must interrupt it if `nests`, and else wait for it.
fn chain(order: Ids, priority: fn(u32) -> u32, nests: bool) -> Result {
    let mut ids = injectable();
    if order == Ids::Falling {
        ids.reverse();
    }
    // The steps in the order that their handlers ended, as hexadecimal digits from 1 up.
    let endings = Arc::new(AtomicUsize::new(0));
    let append = |digits: usize, step: usize| digits << 4 | (step + 1);
    let mut events = Vec::new();
    for (step, &id) in ids.iter().enumerate() {
        let (endings, next) = (endings.clone(), ids.get(step + 1).copied());
        let event = handle(id, priority(step as u32), move |_| {
            if let Some(next) = next {
                sse::inject(next, Hart::this()).expect("an enabled event");
            }
            endings.store(append(endings.load(SeqCst), step), SeqCst);
        })?;
        events.push((id, event));
    }

    let expected = match nests {
        true => (0..ids.len()).rev().fold(0, append),
        false => (0..ids.len()).fold(0, append),
    };
    for hart in Hart::all() {
        for (_, event) in events.iter().filter(|(id, _)| id.is_global()) {
            event.prefer(hart)?;
        }
        sched::run_on(hart, || sse::inject(ids[0], hart))?;
        expect_eq!(endings.swap(0, SeqCst), expected);
    }
    Ok(())
}

fn ask_state() {
    assert!(
        sse::state(LOCAL) == Ok(State::Running),
        "a handler's event is not running"
    );
}

fn inject_again() {
    if !hart_read!(HANDLED).is_multiple_of(11) {
        sse::inject(LOCAL, Hart::this()).expect("a running event");
    }
}

/// A 10 µs timer injects on every hart, as fast as the machine keeps up.
fn stress(runs_per_injection: u64, work: fn()) -> Result {
    let _event = handle(LOCAL, 0, move |_| {
        hart_write!(HANDLED, hart_read!(HANDLED) + 1);
        work();
    })?;
    for hart in Hart::all() {
        RAISED.on(hart).poke(0);
        HANDLED.on(hart).poke(0);
    }
    let plan = Plan {
        route: Route::Timer,
        rate: 100_000,
        hart: None,
    };
    let enough = (INJECTIONS.load(Relaxed) as u64 / 4)
        .div_ceil(runs_per_injection)
        .max(1);
    let timer = Sampler::start(plan, move |_| {
        if hart_read!(RAISED) < enough {
            RAISED.this_cpu().add(1);
            sse::inject(LOCAL, Hart::this()).expect("an enabled event");
        }
    })?;
    eventually("the timer", || {
        Hart::all().all(|hart| RAISED.on(hart).peek() == enough)
    })?;
    drop(timer);
    for hart in Hart::all() {
        expect_eq!(HANDLED.on(hart).peek(), enough * runs_per_injection);
    }
    Ok(())
}
