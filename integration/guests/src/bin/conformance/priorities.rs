//! Which event goes first, and which may interrupt which.

use test_guests::sse::{self, Attribute, EVENTS, EventId, Frame, State};

use crate::log::{self, entered, left};
use crate::{GLOBAL, LOCAL};

checks! {
    portable:
        a_more_urgent_event_nests,
        a_less_urgent_event_waits,
        equal_priorities_go_by_event_id,
        a_handler_that_masks_holds_others_off;
    ours:
        seven_pending_events_go_by_id,
        seven_pending_events_go_by_priority,
        seven_handlers_nest,
        priority_is_unsigned,
}

fn listen(event: EventId, priority: u64, handler: sse::Handler) {
    sse::write(event, Attribute::Priority, [priority]).unwrap();
    sse::listen(event, handler);
}

fn plain(frame: &mut Frame) {
    log::around(frame, || ());
}

fn injects_the_other(frame: &mut Frame) {
    let event = frame.event;
    log::around(frame, || {
        let saved = sse::read::<4>(event, Attribute::InterruptedSepc);
        sse::inject(if event == LOCAL { GLOBAL } else { LOCAL }, 0).unwrap();
        assert_eq!(sse::state(event), State::Running);
        assert_eq!(sse::read(event, Attribute::InterruptedSepc), saved);
    });
}

/// Injects `second` from the handler of `first`; each comes with its priority.
#[track_caller]
fn expect_nesting(first: (EventId, u64), second: (EventId, u64), nests: bool) {
    listen(first.0, first.1, injects_the_other);
    listen(second.0, second.1, plain);
    let (first, second) = (first.0, second.0);
    sse::inject(first, 0).unwrap();
    log::expect(&if nests {
        [
            entered(first, 0),
            entered(second, 0),
            left(second, 0),
            left(first, 0),
        ]
    } else {
        [
            entered(first, 0),
            left(first, 0),
            entered(second, 0),
            left(second, 0),
        ]
    });
    sse::forget(first);
    sse::forget(second);
}

fn a_more_urgent_event_nests() {
    expect_nesting((LOCAL, 2), (GLOBAL, 1), true);
    expect_nesting((GLOBAL, 2), (LOCAL, 1), true);
}

fn a_less_urgent_event_waits() {
    expect_nesting((LOCAL, 1), (GLOBAL, 2), false);
    expect_nesting((GLOBAL, 1), (LOCAL, 2), false);
}

fn equal_priorities_go_by_event_id() {
    expect_nesting((GLOBAL, 5), (LOCAL, 5), true);
    expect_nesting((LOCAL, 5), (GLOBAL, 5), false);
}

fn priority_is_unsigned() {
    expect_nesting((LOCAL, 0x8000_0000), (GLOBAL, 0x7fff_ffff), true);
}

fn a_handler_that_masks_holds_others_off() {
    sse::listen(LOCAL, plain);
    sse::listen(GLOBAL, |frame| {
        sse::mask().unwrap();
        injects_the_other(frame);
    });
    sse::inject(GLOBAL, 0).unwrap();
    // Completion works on a masked hart, and leaves it masked.
    log::expect(&[entered(GLOBAL, 0), left(GLOBAL, 0)]);
    sse::unmask().unwrap();
    log::expect(&[entered(LOCAL, 0), left(LOCAL, 0)]);
}

fn release_all_seven(priorities: [u64; 7], order: [usize; 7]) {
    sse::mask().unwrap();
    for (event, priority) in EVENTS.into_iter().zip(priorities).rev() {
        listen(event, priority, plain);
        sse::inject(event, 0).unwrap();
    }
    sse::unmask().unwrap();
    let steps = order.map(|index| [entered(EVENTS[index], 0), left(EVENTS[index], 0)]);
    log::expect(steps.as_flattened());
}

fn seven_pending_events_go_by_id() {
    release_all_seven([0; 7], [0, 1, 2, 3, 4, 5, 6]);
}

fn seven_pending_events_go_by_priority() {
    release_all_seven([30, 9, 20, 9, 1, 50, 0], [6, 4, 1, 3, 2, 0, 5]);
}

fn seven_handlers_nest() {
    for (event, priority) in EVENTS.into_iter().zip((0..7).rev()) {
        listen(event, priority, |frame| {
            let next = EVENTS.into_iter().find(|&event| event > frame.event);
            log::around(frame, || {
                if let Some(next) = next {
                    sse::inject(next, 0).unwrap();
                }
            });
        });
    }
    sse::inject(EVENTS[0], 0).unwrap();
    let mut steps = [
        EVENTS.map(|event| entered(event, 0)),
        EVENTS.map(|event| left(event, 0)),
    ];
    steps[1].reverse();
    log::expect(steps.as_flattened());
}
