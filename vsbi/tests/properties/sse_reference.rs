//! SSE as the specification and docs/sse.md describe it, in the plainest terms: one flat table of
//! attribute words, searched in full at every question.

use vsbi::abi::Error::{self, *};
use vsbi::abi::low_word;
use vsbi::abi::sse::STANDARD_EVENTS;
use vsbi::platform::{Call, Memory};

use crate::machine::{Cpu, Ram};

pub const HARTS: usize = 3;
pub const UNUSED: u64 = 0;
pub const REGISTERED: u64 = 1;
pub const ENABLED: u64 = 2;
pub const RUNNING: u64 = 3;

#[derive(Clone, Debug, Default)]
pub struct Event {
    pub id: u32,
    /// `None` for a global event.
    pub owner: Option<usize>,
    pub state: u64,
    pub pending: bool,
    /// The host had a part in the pending occurrence, so any hart will do.
    pub roams: bool,
    pub running_on: Option<usize>,
    /// By attribute ID. The status is made up when it is read.
    pub words: [u64; 10],
}

pub struct Reference {
    pub events: Vec<Event>,
    pub masked: [bool; HARTS],
    pub stopped: [bool; HARTS],
}

fn bit(word: u64, index: u32) -> u64 {
    word >> index & 1
}

fn ensure(condition: bool, error: Error) -> Result<(), Error> {
    condition.then_some(()).ok_or(error)
}

impl Event {
    pub fn rank(&self) -> (u64, u32) {
        (self.words[1], self.id)
    }

    pub fn raise(&mut self, by_host: bool) {
        self.roams = self.pending && self.roams || by_host;
        self.pending = true;
    }

    fn step(&mut self, from: u64, to: u64) -> Result<(), Error> {
        ensure(self.state == from, InvalidState)?;
        self.state = to;
        Ok(())
    }

    fn check_write(&self, hart: usize, attribute: usize, value: u64) -> Result<(), Error> {
        match attribute {
            1..=3 => ensure(self.state <= REGISTERED, InvalidState)?,
            6..=9 => {
                ensure(attribute != 7 || value < 64, InvalidParam)?;
                ensure(self.state == RUNNING, InvalidState)?;
            }
            _ => return Err(Denied),
        }
        let valid = match attribute {
            1 => value >> 32 == 0,
            2 => value < 2,
            3 if self.owner.is_some() => return Err(Denied),
            3 => value < HARTS as u64,
            _ => self.running_on == Some(hart),
        };
        ensure(valid, InvalidParam)
    }

    pub fn enter(&mut self, hart: usize, cpu: &mut Cpu) {
        (self.state, self.pending, self.running_on) = (RUNNING, false, Some(hart));
        let old = cpu.sstatus;
        let flags = bit(old, 8) | bit(old, 5) << 1 | bit(old, 23) << 4 | bit(old, 24) << 5;
        self.words[6..].copy_from_slice(&[cpu.sepc, flags, cpu.a6, cpu.a7]);
        let kept = old & !(1 << 1 | 1 << 5 | 1 << 8 | 1 << 23);
        *cpu = Cpu {
            pc: self.words[4],
            mode: 1,
            a6: hart as u64,
            a7: self.words[5],
            sstatus: kept | bit(old, 1) << 5 | cpu.mode << 8 | cpu.optional & 1 << 24,
            sepc: cpu.pc,
            ..*cpu
        };
    }

    fn leave(&mut self) {
        (self.state, self.running_on) = (ENABLED - self.words[2], None);
    }

    fn complete(&mut self, cpu: &mut Cpu) {
        self.leave();
        let (old, flags) = (cpu.sstatus, self.words[7]);
        let kept = old & !(1 << 1 | 1 << 5 | 1 << 8 | cpu.optional);
        let optional = (bit(flags, 4) << 23 | bit(flags, 5) << 24) & cpu.optional;
        *cpu = Cpu {
            pc: cpu.sepc,
            mode: bit(old, 8),
            a6: self.words[8],
            a7: self.words[9],
            sstatus: kept | bit(old, 5) << 1 | bit(flags, 1) << 5 | bit(flags, 0) << 8 | optional,
            sepc: self.words[6],
            ..*cpu
        };
    }
}

impl Reference {
    pub fn new() -> Self {
        let mut events = Vec::new();
        for (hart, id) in (0..HARTS).flat_map(|hart| STANDARD_EVENTS.map(|id| (hart, id.0))) {
            let owner = (id & 0x8000 == 0).then_some(hart);
            if owner.is_some() || hart == 0 {
                let mut event = Event {
                    id,
                    owner,
                    ..Event::default()
                };
                event.words[3] = hart as u64;
                events.push(event);
            }
        }
        Self {
            events,
            masked: [true; HARTS],
            stopped: [false; HARTS],
        }
    }

    pub fn event(&mut self, hart: usize, id: u32) -> Result<&mut Event, Error> {
        let mut visible = self
            .events
            .iter_mut()
            .filter(|event| event.owner.is_none_or(|owner| owner == hart));
        visible.find(|event| event.id == id).ok_or(if id == 1 {
            NotSupported
        } else {
            InvalidParam
        })
    }

    fn running(&self, hart: usize) -> impl Iterator<Item = &Event> {
        self.events
            .iter()
            .filter(move |event| event.running_on == Some(hart))
    }

    /// Whether `hart` may enter `event` now.
    pub fn may_enter(&self, hart: usize, event: &Event) -> bool {
        let home = usize::try_from(event.words[3]).unwrap();
        let anywhere = event.owner.is_none() && (event.roams || self.stopped[home]);
        event.pending
            && event.state == ENABLED
            && (hart == home || anywhere)
            && !self.masked[hart]
            && !self.stopped[hart]
            && self
                .running(hart)
                .all(|running| event.rank() < running.rank())
    }

    /// Completes the most urgent running event, and returns its ID.
    pub fn complete(&mut self, hart: usize, cpu: &mut Cpu) -> Option<u32> {
        let id = self.running(hart).min_by_key(|event| event.rank())?.id;
        self.event(hart, id).unwrap().complete(cpu);
        Some(id)
    }

    /// Any call but a completion that has something to complete.
    pub fn call(&mut self, hart: usize, call: Call, ram: &Ram) -> Result<(), Error> {
        let [id, a1, a2, ..] = call.args;
        let id = low_word(id);
        match call.function {
            0 | 1 => self.access(hart, call, ram),
            2 => {
                ensure(a1.is_multiple_of(2), InvalidParam)?;
                let event = self.event(hart, id)?;
                event.step(UNUSED, REGISTERED)?;
                (event.words[4], event.words[5]) = (a1, a2);
                Ok(())
            }
            3 => self.event(hart, id)?.step(REGISTERED, UNUSED),
            4 => self.event(hart, id)?.step(REGISTERED, ENABLED),
            5 => self.event(hart, id)?.step(ENABLED, REGISTERED),
            6 => Ok(()),
            7 => {
                let target = if id & 0x8000 == 0 { a1 } else { 0 };
                ensure(target < HARTS as u64, InvalidParam)?;
                let event = self.event(target.try_into().unwrap(), id)?;
                if event.state < ENABLED {
                    return ensure(event.words[3] != hart as u64, InvalidState);
                }
                event.raise(false);
                Ok(())
            }
            8 => ensure(
                std::mem::replace(&mut self.masked[hart], false),
                AlreadyStarted,
            ),
            9 => ensure(
                !std::mem::replace(&mut self.masked[hart], true),
                AlreadyStopped,
            ),
            _ => Err(NotSupported),
        }
    }

    fn access(&mut self, hart: usize, call: Call, ram: &Ram) -> Result<(), Error> {
        let [id, first, count] = [0, 1, 2].map(|index| low_word(call.args[index]));
        let [.., low, high, _] = call.args;
        ensure(count != 0, InvalidParam)?;
        ensure(u64::from(first) + u64::from(count) <= 10, BadRange)?;
        let in_ram = ram.contains(low, 8 * u64::from(count));
        ensure(in_ram && low.is_multiple_of(8) && high == 0, InvalidAddress)?;
        let event = self.event(hart, id)?;
        event.words[0] = event.state | u64::from(event.pending) << 2 | 8;
        let slots = (first as usize..(first + count) as usize).zip((low..).step_by(8));
        if call.function == 0 {
            slots.for_each(|(attribute, at)| ram.write(at, event.words[attribute]));
        } else {
            for (attribute, at) in slots.clone() {
                event.check_write(hart, attribute, ram.read(at))?;
            }
            slots.for_each(|(attribute, at)| event.words[attribute] = ram.read(at));
        }
        Ok(())
    }

    pub fn stop(&mut self, hart: usize) {
        for event in &mut self.events {
            if event.owner == Some(hart) && event.state >= ENABLED {
                (event.state, event.running_on) = (UNUSED, None);
                event.pending &= event.roams;
            } else if event.running_on == Some(hart) {
                event.leave();
            }
        }
        (self.masked[hart], self.stopped[hart]) = (true, true);
    }
}
