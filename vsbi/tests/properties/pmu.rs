//! The PMU model against a reference that keeps each counter's value as a plain number.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use vsbi::abi::Error::{
    AlreadyStarted, AlreadyStopped, Failed, InvalidAddress, InvalidParam, NoShmem, NotSupported,
};
use vsbi::abi::SbiResult;
use vsbi::abi::pmu::{Function, config, start, stop};
use vsbi::platform::{Call, Memory};
use vsbi::pmu::{COUNTERS, Pmu, Selector, Source};

use crate::machine::{RAM_START, Ram};

const PAGE_WORDS: usize = 512;

/// Counts cycles and nothing else, and panics if it is used out of turn.
#[derive(Default)]
struct Clock {
    now: u64,
    open: [bool; COUNTERS],
    /// When each running counter started, and its alarm until that has rung.
    running: [Option<(u64, Option<u64>)>; COUNTERS],
}

impl Clock {
    /// Also tells whether an alarm rang.
    fn advance(&mut self, cycles: u64) -> bool {
        self.now += cycles;
        let due = self.running.iter_mut().flatten();
        due.filter_map(|(since, alarm)| alarm.take_if(|alarm| self.now - *since >= *alarm))
            .count()
            > 0
    }
}

impl Source for Clock {
    fn supports(&mut self, selector: Selector) -> bool {
        selector.event == 1
    }

    fn open(&mut self, counter: usize, selector: Selector) -> SbiResult<()> {
        assert!(self.running[counter].is_none());
        self.supports(selector)
            .then(|| self.open[counter] = true)
            .ok_or(NotSupported)
    }

    fn close(&mut self, counter: usize) {
        assert!(self.open[counter] && self.running[counter].is_none());
        self.open[counter] = false;
    }

    fn start(&mut self, counter: usize, alarm: u64) -> SbiResult<()> {
        assert!(self.open[counter] && self.running[counter].is_none());
        self.running[counter] = Some((self.now, Some(alarm)));
        Ok(())
    }

    fn elapsed(&mut self, counter: usize) -> u64 {
        self.now - self.running[counter].unwrap().0
    }

    fn stop(&mut self, counter: usize) -> u64 {
        self.now - self.running[counter].take().unwrap().0
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Counter {
    configured: bool,
    running: bool,
    overflowed: bool,
    value: u64,
}

#[derive(Default)]
struct Reference {
    counters: [Counter; COUNTERS],
    has_page: bool,
}

impl Reference {
    /// Also tells whether an overflow event is due.
    fn advance(&mut self, cycles: u64) -> bool {
        let mut due = false;
        for counter in self.counters.iter_mut().filter(|counter| counter.running) {
            let wrapped;
            (counter.value, wrapped) = counter.value.overflowing_add(cycles);
            due |= wrapped && !counter.overflowed;
            counter.overflowed |= wrapped;
        }
        due
    }

    fn call(
        &mut self,
        function: Function,
        [base, mask, flags, a3]: [u64; 4],
        ram: &Ram,
    ) -> SbiResult {
        let last = u128::from(base) + u128::from(mask.checked_ilog2().ok_or(InvalidParam)?);
        let limit = match function {
            Function::ConfigMatching => 256,
            Function::Start => 3,
            _ => 4,
        };
        if last >= COUNTERS as u128 || flags >= limit {
            return Err(InvalidParam);
        }
        let above = (0..).zip(&mut self.counters[usize::try_from(base).unwrap()..]);
        let mut set = above.filter(|(offset, _)| mask >> offset & 1 != 0);
        if function == Function::ConfigMatching {
            let chosen =
                set.find(|(_, counter)| flags & config::SKIP_MATCH != 0 || !counter.configured);
            let (offset, counter) = chosen.filter(|_| a3 == 1).ok_or(NotSupported)?;
            *counter = Counter {
                configured: true,
                running: counter.running || flags & config::AUTO_START != 0,
                overflowed: false,
                value: if flags & config::CLEAR_VALUE == 0 {
                    counter.value
                } else {
                    0
                },
            };
            return Ok(base + offset);
        }

        let snapshot = flags & 2 != 0;
        if snapshot && !self.has_page {
            return Err(NoShmem);
        }
        let (mut results, mut bitmap) = (Vec::new(), 0);
        for (offset, counter) in set.filter(|(_, counter)| counter.configured) {
            let slot = RAM_START + 8 + 8 * offset;
            if function == Function::Stop {
                results.push(counter.running.then_some(0).ok_or(AlreadyStopped));
                counter.running = false;
                bitmap |= u64::from(counter.overflowed) << offset;
                if snapshot {
                    ram.write(slot, counter.value);
                }
                counter.configured = flags & stop::RESET == 0;
            } else if counter.running {
                results.push(Err(AlreadyStarted));
            } else {
                results.push(Ok(0));
                (counter.running, counter.overflowed) = (true, false);
                counter.value = match flags {
                    start::SET_VALUE => a3,
                    start::FROM_SNAPSHOT => ram.read(slot),
                    _ => counter.value,
                };
            }
        }
        if snapshot && function == Function::Stop {
            ram.write(RAM_START, bitmap);
        }
        results
            .into_iter()
            .reduce(Result::and)
            .unwrap_or(Err(InvalidParam))
    }
}

#[derive(Clone, Debug)]
enum Action {
    Call(Function, [u64; 4]),
    SharePage(bool),
    WriteSlot(u64, u64),
    Count(u64),
    Reset,
    Restore,
}

fn action() -> impl Strategy<Value = Action> {
    let value = || prop_oneof![4 => u64::MAX - 40.., 1 => 0..40_u64];
    let rarely_wild = |below: u64| prop_oneof![30 => 0..below, 1 => any::<u64>()];
    let call = |function, flags, a3: BoxedStrategy<u64>| {
        (rarely_wild(6), rarely_wild(16), rarely_wild(flags), a3).prop_map(
            move |(base, mask, flags, a3)| Action::Call(function, [base, mask, flags, a3]),
        )
    };
    prop_oneof![
        20 => call(Function::ConfigMatching, 256, select(&[1, 1, 1, 2][..]).boxed()),
        30 => call(Function::Start, 4, value().boxed()),
        20 => call(Function::Stop, 4, Just(0).boxed()),
        5 => proptest::bool::weighted(0.8).prop_map(Action::SharePage),
        10 => (0..4_u64, value()).prop_map(|(slot, value)| Action::WriteSlot(slot, value)),
        30 => (0..20_u64).prop_map(Action::Count),
        1 => Just(Action::Reset),
        5 => Just(Action::Restore),
    ]
}

fn call(
    model: &mut Pmu,
    clock: &mut Clock,
    ram: &Ram,
    function: Function,
    [a0, a1, a2, a3]: [u64; 4],
) -> SbiResult {
    let (function, args) = (function as u64, [a0, a1, a2, a3, 0, 0]);
    model.call(Call { function, args }, clock, ram)
}

#[test]
fn a_refused_configuration_keeps_a_running_counters_overflow() {
    let (mut model, mut clock, ram) = (Pmu::default(), Clock::default(), Ram::new(1));
    let mut configure = |model: &mut Pmu, event| {
        let args = [0, 1, config::SKIP_MATCH | config::AUTO_START, event];
        call(model, &mut clock, &ram, Function::ConfigMatching, args)
    };
    assert_eq!(configure(&mut model, 1), Ok(0));
    model.force_overflow(0).unwrap();
    assert_eq!(configure(&mut model, 2), Err(NotSupported));
    assert!(model.has_overflow());
}

#[test]
fn a_long_table_of_events_is_no_invalid_parameter() {
    let (mut model, mut clock, ram) = (Pmu::default(), Clock::default(), Ram::new(2 * 1025));
    let results = [1024, 1025, 1026, 1 << 60].map(|entries| {
        call(
            &mut model,
            &mut clock,
            &ram,
            Function::EventInfo,
            [RAM_START, 0, entries, 0],
        )
    });
    assert_eq!(
        results,
        [Ok(0), Err(Failed), Err(InvalidAddress), Err(InvalidAddress)]
    );
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn any_history_agrees_with_the_reference(history in vec(action(), 0..100)) {
        let (mut model, mut clock, ram) = (Pmu::default(), Clock::default(), Ram::new(PAGE_WORDS));
        let (mut reference, expected_ram) = (Reference::default(), ram.clone());
        let call = |model: &mut Pmu, clock: &mut Clock, function, args| call(model, clock, &ram, function, args);
        for action in history {
            match action {
                Action::Call(function, args) => {
                    let expected = reference.call(function, args, &expected_ram);
                    prop_assert_eq!(call(&mut model, &mut clock, function, args), expected);
                }
                Action::SharePage(share) => {
                    let args = if share { [RAM_START, 0, 0, 0] } else { [u64::MAX, u64::MAX, 0, 0] };
                    prop_assert_eq!(call(&mut model, &mut clock, Function::SetSnapshot, args), Ok(0));
                    reference.has_page = share;
                }
                Action::WriteSlot(slot, value) => {
                    for ram in [&ram, &expected_ram] {
                        ram.write(RAM_START + 8 + 8 * slot, value);
                    }
                }
                // The model gets to look only when an alarm that it asked for rings.
                Action::Count(cycles) => {
                    let raised = clock.advance(cycles) && model.poll(&mut clock);
                    prop_assert_eq!(raised, reference.advance(cycles));
                }
                Action::Restore => {
                    prop_assert!(!model.pause(&mut clock));
                    let saved = model.save();
                    (model, clock) = (Pmu::default(), Clock::default());
                    model.restore(&saved, &mut clock, &ram).unwrap();
                    model.resume(&mut clock).unwrap();
                }
                Action::Reset => {
                    model.reset(&mut clock);
                    reference = Reference::default();
                }
            }
            for (index, counter) in reference.counters.iter().enumerate() {
                let read = call(&mut model, &mut clock, Function::FirmwareRead, [index as u64, 0, 0, 0]);
                prop_assert_eq!(read, Ok(counter.value));
                prop_assert_eq!(clock.open[index], counter.configured);
            }
            let overflowed = reference.counters.iter().any(|counter| counter.running && counter.overflowed);
            prop_assert_eq!(model.has_overflow(), overflowed);
            prop_assert!(ram == expected_ram, "the snapshot pages differ");
        }
    }

    /// `Ram` and `Clock` do the checking: they panic on a stray access.
    #[test]
    fn wild_calls_stay_inside_ram_and_the_counters(
        calls in vec((0..10_u64, proptest::array::uniform6(select(&[
            0, 0, 0, 1, 1, 2, 7, 8, 256, 257, 1 << 60, RAM_START, RAM_START + 4080, RAM_START + 4096, u64::MAX,
        ][..]))), 0..200),
    ) {
        let (mut model, mut clock, ram) = (Pmu::default(), Clock::default(), Ram::new(PAGE_WORDS));
        for (function, args) in calls {
            let _ = model.call(Call { function, args }, &mut clock, &ram);
        }
        model.reset(&mut clock);
        prop_assert_eq!(clock.open, [false; COUNTERS]);
    }
}
