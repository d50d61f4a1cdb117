//! The ten functions on one hart: states, errors, masking and one-shot events.

use test_guests::sse::{self, Attribute, EventId, Function, State, config};
use test_guests::{hart, sbi};
use vsbi::abi::Error::{AlreadyStarted, AlreadyStopped, InvalidParam, InvalidState, NotSupported};

use crate::log::{self, entered};
use crate::{GLOBAL, HARTS, LOCAL, events};

checks! {
    portable:
        each_state_allows_only_its_own_steps,
        a_running_event_allows_no_step,
        reserved_and_unsupported_events_differ,
        event_ids_are_cut_to_32_bits,
        unknown_functions_are_not_supported,
        an_odd_entry_is_refused,
        complete_outside_a_handler_does_nothing,
        inject_checks_its_hart,
        masking_twice_is_an_error,
        self_inject_enters_before_it_returns,
        unmask_enters_before_it_returns,
        enable_enters_before_it_returns,
        one_shot_events_end_up_registered,
        an_inject_from_the_handler_runs_after_it;
    ours:
        all_seven_events_are_offered,
        a_virtual_entry_address_is_accepted,
        a_global_inject_ignores_its_hart,
        hart_ids_are_not_cut_short,
}

/// Tries one function on an event in every way that names an event, with valid other arguments.
fn each_function(event: u64, check: impl Fn(Function, vsbi::abi::SbiResult<()>)) {
    let mut word = 0_u64;
    let buffer = &raw mut word as u64;
    for &function in Function::ALL {
        let arguments = match function {
            Function::ReadAttrs | Function::WriteAttrs => [event, 1, 1, buffer],
            Function::Register => [event, sse::entry_pc(), 0, 0],
            Function::Complete | Function::HartMask | Function::HartUnmask => continue,
            _ => [event, 0, 0, 0],
        };
        check(function, sse::call(function, arguments));
    }
}

fn each_state_allows_only_its_own_steps() {
    type Step = fn(EventId) -> vsbi::abi::SbiResult<()>;
    let steps: [(Step, _, _); 4] = [
        (
            |event| sse::register(event, log::note),
            State::Unused,
            State::Registered,
        ),
        (sse::enable, State::Registered, State::Enabled),
        (sse::disable, State::Enabled, State::Registered),
        (sse::unregister, State::Registered, State::Unused),
    ];
    for event in events() {
        sse::write(event, Attribute::PreferredHart, [0]).ok();
        for (step, from, to) in steps {
            for (wrong, ..) in steps.iter().filter(|(_, other, _)| *other != from) {
                assert_eq!(wrong(event), Err(InvalidState), "{event} is {from}");
            }
            if from != State::Enabled {
                assert_eq!(sse::inject(event, 0), Err(InvalidState));
            }
            assert_eq!(sse::state(event), from);
            assert_eq!(step(event), Ok(()));
            assert_eq!(sse::state(event), to);
        }
    }
}

fn a_running_event_allows_no_step() {
    for event in events() {
        sse::listen(event, |frame| {
            let event = frame.event;
            let register = [event.0.into(), sse::entry_pc()];
            assert_eq!(sse::call(Function::Register, register), Err(InvalidState));
            for step in [sse::enable, sse::disable, sse::unregister] {
                assert_eq!(step(event), Err(InvalidState));
            }
            // Entry clears the pending bit and nothing else.
            let running = State::Running as u64 | sse::status::INJECTABLE;
            assert_eq!(sse::get(event, Attribute::Status), running);
            log::note(frame);
        });
        sse::inject(event, 0).unwrap();
        log::expect(&[entered(event, 0)]);
    }
}

fn reserved_and_unsupported_events_differ() {
    each_function(EventId::LOCAL_DOUBLE_TRAP.0.into(), |function, result| {
        assert_eq!(result, Err(NotSupported), "{function}");
    });
    let reserved = [
        2,
        0x3fff,
        0x8001,
        0x1_0001,
        0x1_8000,
        0x10_0001,
        0xffff_0001,
        0xffff_bfff,
    ];
    let platform = [0x4000, 0xc000, 0xffff_4000, 0xffff_ffff];
    for event in reserved.into_iter().chain(platform) {
        each_function(event, |function, result| {
            assert_eq!(result, Err(InvalidParam), "{function} of {event:#x}");
        });
    }
}

fn event_ids_are_cut_to_32_bits() {
    // A C caller's `uint32_t` arrives sign-extended.
    for high in [0xffff_ffff << 32, 1 << 32] {
        let wide = high | u64::from(LOCAL.0);
        let argument = sse::entry_argument(LOCAL, log::note);
        sse::call(Function::Register, [wide, sse::entry_pc(), argument]).unwrap();
        for function in [
            Function::Enable,
            Function::Inject,
            Function::Disable,
            Function::Unregister,
        ] {
            assert_eq!(sse::call(function, [wide]), Ok(()), "{function}");
        }
        log::expect(&[entered(LOCAL, 0)]);
    }
}

fn unknown_functions_are_not_supported() {
    for function in [10, 11, 0x7fff_ffff, u64::MAX] {
        assert_eq!(sbi::call(sse::extension(), function, []), Err(NotSupported));
    }
}

fn an_odd_entry_is_refused() {
    let register = |offset| {
        sse::call(
            Function::Register,
            [LOCAL.0.into(), sse::entry_pc() + offset],
        )
    };
    assert_eq!(register(1), Err(InvalidParam));
    assert_eq!(sse::state(LOCAL), State::Unused);
    assert_eq!(register(2), Ok(()));
}

fn complete_outside_a_handler_does_nothing() {
    sse::listen(LOCAL, log::note);
    assert_eq!(sse::call(Function::Complete, [77, 88]), Ok(()));
    assert_eq!(sse::state(LOCAL), State::Enabled);
}

fn inject_checks_its_hart() {
    sse::listen(LOCAL, log::note);
    for hart in [HARTS, 1 << 20, u64::MAX] {
        assert_eq!(sse::inject(LOCAL, hart), Err(InvalidParam));
    }
}

fn masking_twice_is_an_error() {
    assert_eq!(sse::unmask(), Err(AlreadyStarted));
    assert_eq!(sse::mask(), Ok(()));
    assert_eq!(sse::mask(), Err(AlreadyStopped));
    assert_eq!(hart::on(1, sse::unmask), Err(AlreadyStarted));
    assert_eq!(sse::unmask(), Ok(()));
}

// In the next three, the call's first argument is not zero, so a lost result shows as an error.

fn self_inject_enters_before_it_returns() {
    for event in events() {
        sse::listen(event, log::note);
        assert_eq!(sse::inject(event, 0), Ok(()));
        log::expect(&[entered(event, 0)]);
        assert_eq!(sse::state(event), State::Enabled);
    }
}

fn unmask_enters_before_it_returns() {
    for event in events() {
        sse::listen(event, log::note);
        sse::mask().unwrap();
        // The second is merged with the first.
        assert_eq!([(); 2].map(|()| sse::inject(event, 0)), [Ok(()); 2]);
        assert!(sse::pending(event));
        log::expect(&[]);
        assert_eq!(sse::call(Function::HartUnmask, [77]), Ok(()));
        log::expect(&[entered(event, 0)]);
    }
}

fn enable_enters_before_it_returns() {
    for event in events() {
        sse::listen(event, log::note);
        sse::mask().unwrap();
        sse::inject(event, 0).unwrap();
        sse::disable(event).unwrap();
        sse::unmask().unwrap();
        assert!(sse::pending(event));
        log::expect(&[]);
        assert_eq!(sse::enable(event), Ok(()));
        log::expect(&[entered(event, 0)]);
    }
}

fn one_shot_events_end_up_registered() {
    for event in events() {
        sse::write(event, Attribute::Config, [config::ONE_SHOT]).unwrap();
        sse::listen(event, log::note);
        for _ in 0..2 {
            sse::inject(event, 0).unwrap();
            log::expect(&[entered(event, 0)]);
            assert_eq!(sse::state(event), State::Registered);
            assert_eq!(sse::inject(event, 0), Err(InvalidState));
            sse::enable(event).unwrap();
        }
    }
}

fn an_inject_from_the_handler_runs_after_it() {
    use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static AGAIN: AtomicBool = AtomicBool::new(false);
    for (event, one_shot) in [(LOCAL, 0), (GLOBAL, 0), (LOCAL, 1), (GLOBAL, 1)] {
        sse::write(event, Attribute::Config, [one_shot]).unwrap();
        sse::listen(event, |frame| {
            let event = frame.event;
            log::around(frame, || {
                if AGAIN.swap(false, Relaxed) {
                    sse::inject(event, 0).unwrap();
                    assert!(sse::pending(event));
                }
            });
        });
        AGAIN.store(true, Relaxed);
        sse::inject(event, 0).unwrap();
        let (enter, leave) = (entered(event, 0), log::left(event, 0));
        if one_shot == 0 {
            log::expect(&[enter, leave, enter, leave]);
            sse::disable(event).unwrap();
        } else {
            log::expect(&[enter, leave]);
            sse::enable(event).unwrap();
            log::expect(&[enter, leave]);
        }
        sse::unregister(event).unwrap();
    }
}

fn all_seven_events_are_offered() {
    assert!(events().eq(sse::EVENTS));
}

fn a_virtual_entry_address_is_accepted() {
    let entry = 0xffff_ffff_8000_1000;
    sse::call(Function::Register, [LOCAL.0.into(), entry]).unwrap();
    assert_eq!(sse::get(LOCAL, Attribute::EntryPc), entry);
}

fn a_global_inject_ignores_its_hart() {
    sse::listen(GLOBAL, log::note);
    assert_eq!(sse::inject(GLOBAL, u64::MAX), Ok(()));
    log::expect(&[entered(GLOBAL, 0)]);
}

fn hart_ids_are_not_cut_short() {
    assert_eq!(sse::inject(LOCAL, 1 << 32), Err(InvalidParam));
    let prefer = sse::write(GLOBAL, Attribute::PreferredHart, [1 << 32]);
    assert_eq!(prefer, Err(InvalidParam));
}
