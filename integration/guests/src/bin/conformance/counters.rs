//! The PMU's functions. `source=timer` or `source=perf` says what the host is known to count with.

use core::sync::atomic::Ordering::Relaxed;

use test_guests::pmu::{self, Counter, Function, SNAPSHOT, config, event, info, start, stop};
use test_guests::{boot, hart, time};
use vsbi::abi::Error::{
    AlreadyStarted, AlreadyStopped, InvalidAddress, InvalidParam, NoShmem, NotSupported,
};

checks! {
    portable:;
    ours:
        counters_are_firmware_counters_of_64_bits,
        matching_hands_out_each_counter_once,
        bad_sets_and_flags_are_refused,
        events_that_cannot_be_counted_are_not_supported,
        a_counter_counts_only_while_started,
        values_are_set_kept_and_cleared,
        each_hart_has_its_own_counters,
        the_snapshot_page_is_checked,
        the_snapshot_is_relative_to_the_base,
}

const WORK: u64 = 200_000;

pub fn cycles() -> Counter {
    Counter::new(event::CYCLES).unwrap()
}

/// An event for a second counter. QEMU's counters cannot both count the same one.
pub fn second_event() -> u64 {
    match boot::option("source") {
        Some("perf") => event::INSTRUCTIONS,
        _ => event::CYCLES,
    }
}

/// Frees every counter, running or not.
pub fn free_all() {
    let _ = pmu::call(Function::Stop, [0, pmu::all(), stop::RESET]);
}

fn count() -> u64 {
    pmu::call(Function::NumCounters, []).unwrap()
}

fn configure(counter: Counter, flags: u64) -> vsbi::abi::SbiResult {
    pmu::call(
        Function::ConfigMatching,
        [counter.0, 1, flags, event::CYCLES],
    )
}

fn counters_are_firmware_counters_of_64_bits() {
    assert_eq!(count(), 8);
    for index in 0..count() {
        let expected = info::FIRMWARE | 63 << info::WIDTH_SHIFT;
        assert_eq!(pmu::call(Function::CounterInfo, [index]), Ok(expected));
        assert_eq!(pmu::call(Function::FirmwareReadHigh, [index]), Ok(0));
    }
    for function in [
        Function::CounterInfo,
        Function::FirmwareRead,
        Function::FirmwareReadHigh,
    ] {
        for index in [count(), 1 << 32, u64::MAX] {
            assert_eq!(
                pmu::call(function, [index]),
                Err(InvalidParam),
                "{function}"
            );
        }
    }
}

fn matching_hands_out_each_counter_once() {
    assert_eq!(
        pmu::call(Function::ConfigMatching, [2, 0b110, 0, event::CYCLES]),
        Ok(3)
    );
    let mut taken = 1 << 3;
    while let Ok(counter) = Counter::new(event::CYCLES) {
        assert_eq!(taken & 1 << counter.0, 0);
        taken |= 1 << counter.0;
    }
    assert_eq!(taken, pmu::all());
    assert_eq!(configure(Counter(5), 0), Err(NotSupported));
    assert_eq!(configure(Counter(5), config::SKIP_MATCH), Ok(5));
    // Linux frees a counter that it has stopped already.
    assert_eq!(Counter(5).stop(stop::RESET), Err(AlreadyStopped));
    assert_eq!(cycles(), Counter(5));
    free_all();
}

fn bad_sets_and_flags_are_refused() {
    let counter = cycles();
    let sets = [
        [0, 0],
        [count(), 1],
        [0, 1 << count() | 1],
        [1, pmu::all()],
        [u64::MAX, 2],
    ];
    for function in [Function::ConfigMatching, Function::Start, Function::Stop] {
        for [base, mask] in sets {
            let result = pmu::call(function, [base, mask, 0, event::CYCLES]);
            assert_eq!(result, Err(InvalidParam), "{function} {base} {mask:#x}");
        }
    }
    assert_eq!(configure(Counter(1), 1 << 8), Err(InvalidParam));
    assert_eq!(counter.start(1 << 2, 0), Err(InvalidParam));
    assert_eq!(
        counter.start(start::SET_VALUE | start::FROM_SNAPSHOT, 0),
        Err(InvalidParam)
    );
    assert_eq!(counter.stop(1 << 2), Err(InvalidParam));
    assert_eq!(
        Counter(1).start(0, 0),
        Err(InvalidParam),
        "it counts nothing"
    );
    free_all();
}

fn events_that_cannot_be_counted_are_not_supported() {
    const CACHE_MISSES: u64 = 4;
    const L1_READ_MISSES: u64 = 1 << event::TYPE_SHIFT | 1;
    const RESERVED_TYPE: u64 = 7 << event::TYPE_SHIFT;
    #[repr(align(16))]
    struct Entry([u64; 2]);
    let expect = |event, supported: bool| {
        let expected = if supported { Ok(()) } else { Err(NotSupported) };
        assert_eq!(Counter::new(event).map(drop), expected, "event {event:#x}");
        let mut entry = Entry([event | 0xffff_ffff << 32, 0]);
        assert_eq!(
            pmu::call(Function::EventInfo, [&raw mut entry as u64, 0, 1]),
            Ok(0)
        );
        assert_eq!(entry.0, [event | u64::from(supported) << 32, 0]);
    };
    expect(event::CYCLES, true);
    expect(0, false);
    expect(RESERVED_TYPE, false);
    match boot::option("source") {
        Some("perf") => expect(event::INSTRUCTIONS, true),
        Some("timer") => {
            for event in [event::INSTRUCTIONS, CACHE_MISSES, L1_READ_MISSES] {
                expect(event, false);
            }
        }
        other => panic!("source is {other:?}, not perf or timer"),
    }
    assert_eq!(
        pmu::call(Function::EventInfo, [0, 0, 1]),
        Err(InvalidAddress)
    );
    free_all();
}

fn a_counter_counts_only_while_started() {
    let counter = cycles();
    assert_eq!(counter.stop(0), Err(AlreadyStopped));
    time::spin(WORK);
    assert_eq!(counter.read(), 0);
    assert_eq!(counter.start(0, 0), Ok(0));
    assert_eq!(counter.start(0, 0), Err(AlreadyStarted));
    let early = counter.read();
    time::spin(WORK);
    let late = counter.read();
    assert!(early < late, "{early} then {late}");
    assert_eq!(counter.stop(0), Ok(0));
    let stopped = counter.read();
    time::spin(WORK);
    assert!(stopped >= late);
    assert_eq!(counter.read(), stopped);
    free_all();
}

fn values_are_set_kept_and_cleared() {
    const VALUE: u64 = 0x7654 << 48;
    let counter = cycles();
    let mut last = VALUE;
    for flags in [start::SET_VALUE, 0] {
        counter.start(flags, VALUE).unwrap();
        time::spin(WORK);
        counter.stop(0).unwrap();
        assert!((last + 1..VALUE + (1 << 40)).contains(&counter.read()));
        last = counter.read();
    }
    configure(counter, config::SKIP_MATCH).unwrap();
    assert_eq!(counter.read(), last);
    configure(counter, config::SKIP_MATCH | config::CLEAR_VALUE).unwrap();
    assert_eq!(counter.read(), 0);
    configure(counter, config::SKIP_MATCH | config::AUTO_START).unwrap();
    assert_eq!(counter.stop(0), Ok(0));
    free_all();
}

fn each_hart_has_its_own_counters() {
    let counter = cycles();
    counter.start(start::SET_VALUE, 1 << 60).unwrap();
    hart::on(2, || {
        assert_eq!(cycles(), counter);
        assert_eq!(counter.read(), 0);
        free_all();
    });
    assert_eq!(counter.stop(stop::RESET), Ok(0));
}

fn the_snapshot_page_is_checked() {
    let share = |low, high, flags| pmu::call(Function::SetSnapshot, [low, high, flags]);
    let (page, ram) = (&raw const SNAPSHOT as u64, boot::ram());
    assert_eq!(share(page, 0, 1), Err(InvalidParam));
    assert_eq!(share(page + 8, 0, 0), Err(InvalidParam));
    assert_eq!(share(page, 1, 0), Err(InvalidAddress));
    for wild in [0, ram.start - 4096, ram.end, !0xfff] {
        assert_eq!(share(wild, 0, 0), Err(InvalidAddress), "{wild:#x}");
    }
    assert_eq!(share(page, 0, 0), Ok(0));
    assert_eq!(share(u64::MAX, u64::MAX, 0), Ok(0));
    let counter = cycles();
    assert_eq!(counter.start(start::FROM_SNAPSHOT, 0), Err(NoShmem));
    counter.start(0, 0).unwrap();
    assert_eq!(counter.stop(stop::TAKE_SNAPSHOT), Err(NoShmem));
    assert_eq!(counter.stop(stop::RESET), Ok(0));
}

fn the_snapshot_is_relative_to_the_base() {
    const UNTOUCHED: u64 = 0x5a5a;
    pmu::share_snapshot().unwrap();
    let (steady, wrapping) = (Counter(2), Counter(4));
    configure(steady, 0).unwrap();
    pmu::call(Function::ConfigMatching, [wrapping.0, 1, 0, second_event()]).unwrap();
    let values = [1 << 62, UNTOUCHED, u64::MAX, UNTOUCHED];
    for (slot, value) in SNAPSHOT.values.iter().zip(values) {
        slot.store(value, Relaxed);
    }
    SNAPSHOT.overflowed.store(u64::MAX, Relaxed);
    pmu::call(Function::Start, [2, 0b101, start::FROM_SNAPSHOT]).unwrap();
    time::spin(WORK);
    pmu::call(Function::Stop, [2, 0b101, stop::TAKE_SNAPSHOT]).unwrap();
    let page = [0, 1, 2, 3].map(|slot| SNAPSHOT.values[slot].load(Relaxed));
    assert_eq!(page, [steady.read(), UNTOUCHED, wrapping.read(), UNTOUCHED]);
    assert!(page[0] > 1 << 62 && page[2] < 1 << 40, "{page:x?}");
    assert_eq!(SNAPSHOT.overflowed.load(Relaxed), 0b100);
    free_all();
}
