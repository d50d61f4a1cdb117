//! The ten attributes, and the buffers that carry them.

use test_guests::sse::Attribute::{
    Config, EntryArg, EntryPc, InterruptedA6, InterruptedA7, InterruptedFlags, InterruptedSepc,
    PreferredHart, Priority, Status,
};
use test_guests::sse::{self, Attribute, Function, flags, status};
use test_guests::{boot, hart};
use vsbi::abi::Error::{BadRange, Denied, InvalidAddress, InvalidParam, InvalidState};

use crate::log::{self, entered};
use crate::{GLOBAL, HARTS, LOCAL, events};

checks! {
    portable:
        reset_values,
        buffers_are_packed_from_their_start,
        read_only_attributes_are_denied,
        settings_change_only_until_enabled,
        bad_values_are_refused,
        a_write_is_all_or_nothing,
        ids_and_counts_are_cut_to_32_bits,
        errors_come_in_order,
        interrupted_attributes_need_a_running_handler,
        all_six_flags_are_writable,
        only_the_handlers_hart_writes_what_it_interrupted,
        local_events_are_per_hart_and_global_ones_shared;
    ours:
        wild_pointers_are_refused,
}

const INTERRUPTED: [Attribute; 4] = [
    InterruptedSepc,
    InterruptedFlags,
    InterruptedA6,
    InterruptedA7,
];
const ACCESSES: [Function; 2] = [Function::ReadAttrs, Function::WriteAttrs];

/// On a hart that no earlier check has used.
fn reset_values() {
    hart::on(2, || {
        for event in events().filter(|event| !event.is_global()) {
            let expected = [status::INJECTABLE, 0, 0, 2, 0, 0, 0, 0, 0, 0];
            assert_eq!(sse::read(event, Status), Ok(expected), "{event}");
        }
    });
}

fn buffers_are_packed_from_their_start() {
    const UNTOUCHED: u64 = 0x5a5a_5a5a_5a5a_5a5a;
    sse::write(GLOBAL, Priority, [0xffff_fffe, 1, 2]).unwrap();
    sse::call(
        Function::Register,
        [GLOBAL.0.into(), sse::entry_pc(), u64::MAX],
    )
    .unwrap();
    let all: [u64; 10] = sse::read(GLOBAL, Status).unwrap();
    assert_eq!(all[..6], [9, 0xffff_fffe, 1, 2, sse::entry_pc(), u64::MAX]);
    for first in 0..all.len() {
        for count in 1..=all.len() - first {
            let mut buffer = [UNTOUCHED; 12];
            let mut expected = buffer;
            expected[1..=count].copy_from_slice(&all[first..][..count]);
            let address = buffer.as_mut_ptr() as u64 + 8;
            let arguments = [GLOBAL.0.into(), first as u64, count as u64, address];
            assert_eq!(sse::call(Function::ReadAttrs, arguments), Ok(()));
            assert_eq!(buffer, expected);
        }
    }
}

fn read_only_attributes_are_denied() {
    for event in events() {
        sse::register(event, log::note).unwrap();
        let before = sse::read::<10>(event, Status);
        for attribute in [Status, EntryPc, EntryArg] {
            assert_eq!(
                sse::write(event, attribute, [2]),
                Err(Denied),
                "{attribute}"
            );
        }
        if !event.is_global() {
            assert_eq!(sse::write(event, PreferredHart, [0]), Err(Denied));
        }
        assert_eq!(sse::read(event, Status), before);
    }
}

fn settings_change_only_until_enabled() {
    fn frozen(event: sse::EventId) {
        for attribute in [Priority, Config, PreferredHart] {
            // The state is judged first, so a bad value makes no difference.
            for value in [0, u64::MAX] {
                assert_eq!(sse::write(event, attribute, [value]), Err(InvalidState));
            }
        }
    }
    for event in events() {
        // Linux sets the priority before it registers.
        assert_eq!(sse::write(event, Priority, [7, 1]), Ok(()));
        sse::listen(event, |frame| {
            frozen(frame.event);
            log::note(frame);
        });
        frozen(event);
        assert_eq!(sse::read(event, Priority), Ok([7, 1]));
        sse::inject(event, 0).unwrap();
        log::expect(&[entered(event, 0)]);
        assert_eq!(sse::write(event, Priority, [8, 0]), Ok(()));
        assert_eq!(sse::read(event, Priority), Ok([8, 0]));
    }
}

fn bad_values_are_refused() {
    let bad = [
        (Priority, 1 << 32),
        (Priority, u64::MAX),
        (Config, 2),
        (Config, 1 << 63),
        (PreferredHart, HARTS),
        (PreferredHart, u64::MAX),
    ];
    for (attribute, value) in bad {
        assert_eq!(
            sse::write(GLOBAL, attribute, [value]),
            Err(InvalidParam),
            "{attribute}"
        );
    }
    assert_eq!(sse::write(GLOBAL, Priority, [u32::MAX.into()]), Ok(()));
}

fn a_write_is_all_or_nothing() {
    let before = sse::read::<10>(GLOBAL, Status);
    assert_eq!(
        sse::write(GLOBAL, Priority, [5, 1, HARTS]),
        Err(InvalidParam)
    );
    assert_eq!(sse::write(GLOBAL, Priority, [5, 1, 1, 0]), Err(Denied));
    // The first attribute in error decides.
    assert_eq!(
        sse::write(GLOBAL, Priority, [5, 2, 1, 0]),
        Err(InvalidParam)
    );
    assert_eq!(sse::read(GLOBAL, Status), before);
}

fn ids_and_counts_are_cut_to_32_bits() {
    let mut word = 42_u64;
    let (high, buffer) = (0xdead << 32, &raw mut word as u64);
    let arguments = |count: u64| {
        [
            high | u64::from(LOCAL.0),
            high | Priority as u64,
            high | count,
            buffer,
        ]
    };
    assert_eq!(sse::call(Function::WriteAttrs, arguments(1)), Ok(()));
    assert_eq!(sse::get(LOCAL, Priority), 42);
    sse::write(LOCAL, Priority, [43]).unwrap();
    assert_eq!(sse::call(Function::ReadAttrs, arguments(1)), Ok(()));
    assert_eq!(word, 43);
    assert_eq!(
        sse::call(Function::ReadAttrs, arguments(0)),
        Err(InvalidParam)
    );
}

fn errors_come_in_order() {
    let mut buffer = [0_u64; 10];
    let good = buffer.as_mut_ptr() as u64;
    let unsupported = sse::EventId::LOCAL_DOUBLE_TRAP.0.into();
    let cases = [
        ([10, 0, good + 1, 0], InvalidParam),
        ([10, 1, good + 1, 0], BadRange),
        ([0, 11, good + 1, 0], BadRange),
        ([9, 2, good + 1, 0], BadRange),
        ([0xffff_ffff, 2, good + 1, 0], BadRange),
        ([2, 0xffff_ffff, good + 1, 0], BadRange),
        ([0, 1, good + 4, 0], InvalidAddress),
        ([0, 1, good, 1], InvalidAddress),
        ([0, 1, good, 0], vsbi::abi::Error::NotSupported),
    ];
    for function in ACCESSES {
        for ([first, count, low, high], error) in cases {
            let result = sse::call(function, [unsupported, first, count, low, high]);
            assert_eq!(
                result,
                Err(error),
                "{function} {first} {count} {low:#x} {high}"
            );
        }
    }
}

fn interrupted_attributes_need_a_running_handler() {
    sse::listen(GLOBAL, log::note);
    for event in [LOCAL, GLOBAL] {
        for attribute in INTERRUPTED {
            assert_eq!(sse::write(event, attribute, [0]), Err(InvalidState));
        }
        // Here alone the value is judged before the state.
        assert_eq!(
            sse::write(event, InterruptedFlags, [1 << 6]),
            Err(InvalidParam)
        );
    }
}

fn all_six_flags_are_writable() {
    sse::listen(LOCAL, |frame| {
        let saved = sse::get(LOCAL, InterruptedFlags);
        for bit in 0..64 {
            let result = sse::write(LOCAL, InterruptedFlags, [1 << bit]);
            assert_eq!(result, if bit < 6 { Ok(()) } else { Err(InvalidParam) });
            assert_eq!(sse::get(LOCAL, InterruptedFlags), 1 << bit.min(5));
        }
        sse::write(LOCAL, InterruptedFlags, [flags::ALL]).unwrap();
        sse::write(LOCAL, InterruptedFlags, [saved]).unwrap();
        log::note(frame);
    });
    sse::inject(LOCAL, 0).unwrap();
    log::expect(&[entered(LOCAL, 0)]);
}

fn only_the_handlers_hart_writes_what_it_interrupted() {
    sse::listen(GLOBAL, |frame| {
        let here = sse::read::<10>(GLOBAL, Status);
        for attribute in INTERRUPTED {
            assert_eq!(
                hart::on(1, || sse::write(GLOBAL, attribute, [0])),
                Err(InvalidParam)
            );
        }
        // Nor can another hart complete it.
        hart::on(1, || sse::call(Function::Complete, [])).unwrap();
        assert_eq!(hart::on(1, || sse::read(GLOBAL, Status)), here);
        log::note(frame);
    });
    sse::inject(GLOBAL, 0).unwrap();
    log::expect(&[entered(GLOBAL, 0)]);
}

fn local_events_are_per_hart_and_global_ones_shared() {
    for event in events() {
        sse::write(event, Priority, [3]).unwrap();
        sse::listen(event, log::note);
        let expected = if event.is_global() {
            [10, 3, 0, 0]
        } else {
            [8, 0, 0, 1]
        };
        assert_eq!(
            hart::on(1, || sse::read(event, Status)),
            Ok(expected),
            "{event}"
        );
    }
}

fn wild_pointers_are_refused() {
    const UART: u64 = 0x1000_0000;
    let ram = boot::ram();
    let wild = [
        0,
        UART,
        ram.start - 8,
        ram.end - 8,
        ram.end,
        1 << 56,
        1 << 63,
        u64::MAX - 7,
    ];
    let access = |function, address| sse::call(function, [LOCAL.0.into(), 1, 2, address]);
    for function in ACCESSES {
        for address in wild {
            assert_eq!(
                access(function, address),
                Err(InvalidAddress),
                "{address:#x}"
            );
        }
    }
    for function in ACCESSES {
        assert_eq!(access(function, ram.start), Ok(()));
        assert_eq!(access(function, ram.end - 16), Ok(()));
    }
}
