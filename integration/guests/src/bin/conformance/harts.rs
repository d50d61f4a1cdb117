//! Events between harts, and harts that stop and start. KVM tells the VMM of neither a stop nor a
//! start, so these checks take care about which harts make a call, and when.

use test_guests::pmu::{self, Counter};
use test_guests::sse::{self, Attribute, EventId, Frame, Function, State};
use test_guests::{hart, time};
use vsbi::abi::Error::{AlreadyStopped, InvalidParam, NoShmem};

use crate::log::{self, entered};
use crate::{GLOBAL, LOCAL, events};

checks! {
    portable:
        a_local_event_wakes_its_hart,
        an_inject_at_a_hart_that_does_not_listen_is_dropped,
        a_masked_hart_keeps_its_event_pending,
        a_global_event_goes_to_its_preferred_hart,
        a_global_event_waits_for_a_masked_preferred_hart,
        a_stop_leaves_other_harts_events_alone;
    ours:
        a_stop_frees_local_events_and_masks,
        a_restart_without_an_exit_is_noticed,
        no_event_enters_a_hart_that_is_just_starting,
        a_stop_inside_a_local_handler,
        a_stop_inside_a_global_handler,
        a_stop_inside_a_global_handler_frees_what_waited,
        a_global_event_avoids_a_stopped_hart_until_it_is_back,
        a_stop_frees_the_counters,
}

/// Waits for the handler's log entry, and for its hart to be back from it.
#[track_caller]
fn expect_on(target: u64, event: EventId) {
    log::await_steps(&[entered(event, target)]);
    hart::on(target, || ());
}

/// Lets an event that should not come show itself.
fn expect_nothing() {
    time::sleep(20 * time::MILLISECOND);
    log::expect(&[]);
}

fn revive(target: u64) {
    hart::start(target);
    assert_eq!(hart::on(target, sse::unmask), Ok(()), "harts start masked");
}

fn note_and_stop(frame: &mut Frame) {
    log::note(frame);
    hart::stop();
}

fn a_local_event_wakes_its_hart() {
    for event in events().filter(|event| !event.is_global()) {
        for target in [1, 2] {
            hart::on(target, || sse::listen(event, log::note));
        }
        for target in [2, 1] {
            assert_eq!(sse::inject(event, target), Ok(()));
            expect_on(target, event);
        }
    }
}

fn an_inject_at_a_hart_that_does_not_listen_is_dropped() {
    hart::on(2, || sse::register(LOCAL, log::note)).unwrap();
    for target in [1, 2] {
        assert_eq!(sse::inject(LOCAL, target), Ok(()));
    }
    expect_nothing();
    hart::on(1, || sse::listen(LOCAL, log::note));
    hart::on(2, || sse::enable(LOCAL)).unwrap();
}

fn wait_while_masked(event: EventId) {
    hart::on(1, || sse::listen(event, log::note));
    hart::on(1, sse::mask).unwrap();
    sse::inject(event, 1).unwrap();
    time::wait_until("it is pending", || hart::on(1, || sse::pending(event)));
    expect_nothing();
    hart::on(1, sse::unmask).unwrap();
    log::expect(&[entered(event, 1)]);
}

fn a_masked_hart_keeps_its_event_pending() {
    wait_while_masked(LOCAL);
}

fn a_global_event_waits_for_a_masked_preferred_hart() {
    wait_while_masked(GLOBAL);
}

fn a_global_event_goes_to_its_preferred_hart() {
    for event in events().filter(|event| event.is_global()) {
        for (preferred, injector) in [(1, 0), (2, 1), (0, 2), (1, 1)] {
            hart::on(preferred, || sse::listen(event, log::note));
            hart::on(injector, || sse::inject(event, injector)).unwrap();
            expect_on(preferred, event);
            sse::forget(event);
        }
    }
}

fn a_stop_leaves_other_harts_events_alone() {
    sse::listen(LOCAL, log::note);
    sse::listen(GLOBAL, log::note);
    hart::on(1, || sse::listen(LOCAL, log::note));
    hart::retire(1);
    for event in [LOCAL, GLOBAL] {
        sse::inject(event, 0).unwrap();
        log::expect(&[entered(event, 0)]);
    }
    hart::start(1);
    // OpenSBI starts a hart as masked or unmasked as it stopped.
    hart::on(1, sse::unmask).ok();
}

fn a_stop_frees_local_events_and_masks() {
    hart::on(1, || {
        sse::listen(LOCAL, log::note);
        sse::register(EventId::LOCAL_LOW_RAS, log::note).unwrap();
    });
    hart::retire(1);
    assert_eq!(sse::inject(LOCAL, 1), Ok(()));
    hart::start(1);
    hart::on(1, || {
        assert_eq!(sse::mask(), Err(AlreadyStopped));
        assert_eq!(sse::state(LOCAL), State::Unused);
        assert_eq!(sse::state(EventId::LOCAL_LOW_RAS), State::Registered);
        sse::unmask().unwrap();
        sse::listen(LOCAL, log::note);
    });
    // The inject at the stopped hart was dropped.
    expect_nothing();
    sse::inject(LOCAL, 1).unwrap();
    expect_on(1, LOCAL);
}

/// No hart leaves KVM between the stop and the restarted hart's first call.
fn a_restart_without_an_exit_is_noticed() {
    for restarts in [1, 1, 2, 3] {
        hart::on(1, || sse::listen(LOCAL, log::note));
        for _ in 0..restarts {
            hart::retire(1);
            hart::start(1);
        }
        assert_eq!(hart::on(1, || sse::state(LOCAL)), State::Unused);
        assert_eq!(hart::on(1, sse::unmask), Ok(()));
    }
}

/// KVM shows a hart that was just started with the registers that it stopped with.
fn no_event_enters_a_hart_that_is_just_starting() {
    for _ in 0..20 {
        hart::on(1, || sse::listen(LOCAL, log::note));
        hart::retire(1);
        hart::start(1);
        sse::inject(LOCAL, 1).unwrap();
        assert_eq!(hart::on(1, sse::unmask), Ok(()));
        log::expect(&[]);
    }
}

fn a_stop_inside_a_local_handler() {
    hart::on(1, || sse::listen(LOCAL, note_and_stop));
    sse::inject(LOCAL, 1).unwrap();
    hart::wait_stopped(1);
    log::expect(&[entered(LOCAL, 1)]);
    revive(1);
    hart::on(1, || {
        assert_eq!(sse::state(LOCAL), State::Unused);
        assert_eq!(
            sse::call(Function::Complete, []),
            Ok(()),
            "nothing is left to resume"
        );
        // The abandoned handler would outrank this one.
        sse::listen(GLOBAL, log::note);
        sse::inject(GLOBAL, 1).unwrap();
    });
    log::expect(&[entered(GLOBAL, 1)]);
}

fn a_stop_inside_a_global_handler() {
    hart::on(1, || sse::listen(GLOBAL, note_and_stop));
    sse::inject(GLOBAL, 1).unwrap();
    hart::wait_stopped(1);
    log::expect(&[entered(GLOBAL, 1)]);
    assert_eq!(sse::state(GLOBAL), State::Enabled);
    sse::forget(GLOBAL);
    sse::listen(GLOBAL, log::note);
    sse::inject(GLOBAL, 0).unwrap();
    log::expect(&[entered(GLOBAL, 0)]);
    revive(1);
}

/// The pending occurrence finds another hart, at the latest when one asks about the event.
fn a_stop_inside_a_global_handler_frees_what_waited() {
    hart::on(2, sse::mask).unwrap();
    hart::on(1, || {
        sse::listen(GLOBAL, |frame| {
            log::note(frame);
            if hart::id() == 1 {
                sse::inject(GLOBAL, 1).unwrap();
                hart::stop();
            }
        });
    });
    sse::inject(GLOBAL, 1).unwrap();
    hart::wait_stopped(1);
    sse::state(GLOBAL);
    log::await_steps(&[entered(GLOBAL, 1), entered(GLOBAL, 0)]);
    revive(1);
    hart::on(2, sse::unmask).unwrap();
}

fn a_global_event_avoids_a_stopped_hart_until_it_is_back() {
    hart::on(1, || sse::listen(GLOBAL, log::note));
    hart::retire(1);
    sse::mask().unwrap();
    sse::inject(GLOBAL, 0).unwrap();
    expect_on(2, GLOBAL);
    sse::unmask().unwrap();
    assert_eq!(sse::get(GLOBAL, Attribute::PreferredHart), 1);
    // A stopped hart may be named, too.
    sse::disable(GLOBAL).unwrap();
    assert_eq!(sse::write(GLOBAL, Attribute::PreferredHart, [1]), Ok(()));
    sse::enable(GLOBAL).unwrap();
    revive(1);
    sse::inject(GLOBAL, 0).unwrap();
    expect_on(1, GLOBAL);
}

fn a_stop_frees_the_counters() {
    let counter = hart::on(1, || {
        pmu::share_snapshot().unwrap();
        let counter = Counter::new(pmu::event::CYCLES).unwrap();
        counter.arm(1 << 40).unwrap();
        counter
    });
    hart::retire(1);
    revive(1);
    hart::on(1, || {
        assert_eq!(counter.stop(0), Err(InvalidParam));
        assert_eq!(Counter::new(pmu::event::CYCLES), Ok(counter));
        assert_eq!(counter.start(pmu::start::FROM_SNAPSHOT, 0), Err(NoShmem));
    });
}
