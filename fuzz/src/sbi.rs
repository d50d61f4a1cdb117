//! SSE and PMU calls by several harts, with all that the host can do in between.

use vsbi::abi::sse::{EventId, Function, STANDARD_EVENTS};
use vsbi::abi::{Error, SbiResult};
use vsbi::platform::{Call, Memory};
use vsbi::pmu::{COUNTERS, Pmu, Selector, Source};
use vsbi::sse::{EventReport, Origin, Sse};

use crate::Input;
use crate::board::{HARTS, RAM};
use crate::machine::{Cpu, RAM_START, Ram, Recorder};

/// Counts for any even event, and panics where the model breaks the rules of [`Source`].
#[derive(Default)]
pub(crate) struct Counters {
    open: [bool; COUNTERS],
    counted: [Option<u64>; COUNTERS],
}

impl Source for Counters {
    fn supports(&mut self, selector: Selector) -> bool {
        selector.event.is_multiple_of(2)
    }

    fn open(&mut self, counter: usize, selector: Selector) -> SbiResult<()> {
        assert!(self.counted[counter].is_none());
        let supported = self.supports(selector);
        self.open[counter] |= supported;
        supported.then_some(()).ok_or(Error::NotSupported)
    }

    fn close(&mut self, counter: usize) {
        assert!(std::mem::take(&mut self.open[counter]) && self.counted[counter].is_none());
    }

    fn start(&mut self, counter: usize, alarm: u64) -> SbiResult<()> {
        assert!(self.open[counter] && alarm > 0 && self.counted[counter].replace(0).is_none());
        Ok(())
    }

    fn elapsed(&mut self, counter: usize) -> u64 {
        self.counted[counter].unwrap()
    }

    fn stop(&mut self, counter: usize) -> u64 {
        self.counted[counter].take().unwrap()
    }
}

#[derive(Default)]
pub(crate) struct Hart {
    cpu: Cpu,
    pub pmu: Pmu,
    pub counters: Counters,
}

pub(crate) struct Machine {
    pub sse: Sse<Recorder>,
    pub harts: [Hart; HARTS],
    pub ram: Ram,
}

const SSE_CALL: u8 = 0;
const PMU_CALL: u8 = 1;
const RAISE: u8 = 2;
const COUNT: u8 = 3;

/// Kinds of argument, so that one byte makes a meaningful one.
const SMALL: u8 = 0;
const EVENT: u8 = 1;
const ADDRESS: u8 = 2;

fn argument(input: &mut Input) -> u64 {
    match input.byte() % 5 {
        SMALL => input.number(1),
        EVENT => input.pick(&STANDARD_EVENTS).0.into(),
        ADDRESS => RAM_START + 256 * input.number(1),
        3 => !input.number(1),
        _ => input.number(8),
    }
}

fn call(input: &mut Input) -> Call {
    let (function, count) = (input.number(1), usize::from(input.byte() % 7));
    let args = std::array::from_fn(|index| if index < count { argument(input) } else { 0 });
    Call { function, args }
}

impl Machine {
    pub fn new() -> Self {
        Self {
            sse: Sse::new(Recorder::default(), HARTS, &STANDARD_EVENTS),
            harts: Default::default(),
            ram: Ram::new(RAM / 8),
        }
    }

    /// Tells whether a handler was entered.
    pub fn drive(&mut self, input: &[u8]) -> bool {
        let (mut input, mut entered) = (Input(input), false);
        while !input.0.is_empty() {
            let (action, index) = (input.byte() % 10, usize::from(input.byte()) % HARTS);
            self.step(action, index, &mut input);
            entered |= self
                .sse
                .deliver(index, &mut self.harts[index].cpu)
                .is_some();
            let locals = (0..HARTS).flat_map(|hart| self.sse.hart_report(hart).events);
            locals
                .chain(self.sse.global_report())
                .for_each(check_counts);
        }
        entered
    }

    fn step(&mut self, action: u8, index: usize, input: &mut Input) {
        let (sse, ram) = (&self.sse, &self.ram);
        let Hart { cpu, pmu, counters } = &mut self.harts[index];
        match action {
            SSE_CALL => _ = sse.call(index, call(input), cpu, ram),
            PMU_CALL => _ = pmu.call(call(input), counters, ram),
            RAISE => _ = sse.raise(input.pick(&STANDARD_EVENTS), index, Origin::Host),
            COUNT => {
                let events = argument(input);
                for counted in counters.counted.iter_mut().flatten() {
                    *counted = counted.saturating_add(events);
                }
                if pmu.poll(counters) {
                    _ = sse.raise(EventId::PMU_OVERFLOW, index, Origin::Counter);
                }
            }
            4 => ram.write(RAM_START + 8 * input.number(1), argument(input)),
            5 => {
                pmu.reset(counters);
                sse.withdraw_overflow(index);
                sse.stop_hart(index);
            }
            6 => sse.set_stopped(index, false),
            7 => _ = sse.take_over(),
            8 => sse.reset(),
            _ => {
                pmu.pause(counters);
                let (events, values) = (sse.save(), pmu.save());
                sse.restore(&events).expect("what is saved restores");
                pmu.restore(&values, counters, ram).expect("so does this");
                assert_eq!((sse.save(), pmu.save()), (events, values));
                pmu.resume(counters).unwrap();
            }
        }
    }
}

fn check_counts(event: EventReport) {
    let (counts, running) = (event.counts, u64::from(event.running_on.is_some()));
    let ended = counts.merged + counts.dropped + counts.completed + counts.abandoned;
    assert_eq!(counts.raised, ended + running + u64::from(event.pending));
}

pub fn run(input: &[u8]) -> bool {
    Machine::new().drive(input)
}

/// Each has hart 0 take one event, from itself and then from the host, and run a counter.
pub fn seeds() -> Vec<Vec<u8>> {
    let seed = |event: u8| {
        let sse = |function: Function, rest: &[u8]| {
            let count = u8::try_from(1 + rest.len() / 2).unwrap();
            [&[SSE_CALL, 0, function as u8, count, EVENT, event], rest].concat()
        };
        let priority = [SMALL, 1, SMALL, 1, ADDRESS, 0];
        [
            sse(Function::Register, &[ADDRESS, 1]),
            sse(Function::WriteAttrs, &priority),
            sse(Function::Enable, &[]),
            sse(Function::HartUnmask, &[]),
            sse(Function::Inject, &[]),
            sse(Function::ReadAttrs, &priority),
            sse(Function::Complete, &[]),
            vec![PMU_CALL, 0, 7, 1, ADDRESS, 16],
            vec![PMU_CALL, 0, 2, 4, SMALL, 0, SMALL, 3, SMALL, 0, SMALL, 2],
            vec![PMU_CALL, 0, 3, 4, SMALL, 0, SMALL, 1, SMALL, 1, 3, 9],
            vec![COUNT, 0, SMALL, 50, RAISE, 0, event],
        ]
        .concat()
    };
    (0..7).map(seed).collect()
}
