//! The guest's PMU functions (SBI 3.0, chapter 11).

use super::{COUNTERS, Pmu, Selector, Source};
use crate::abi::pmu::{Function, config, info, snapshot, start, stop};
use crate::abi::{Error, SbiResult, low_word};
use crate::platform::{Call, Memory, shared_memory};

/// An event index is 20 bits wide.
pub(super) const EVENT_MASK: u32 = 0xf_ffff;

/// Each entry of `event_get_info` may cost the source a system call. Linux asks about 64 at once.
const MAX_EVENT_INFO_ENTRIES: u64 = 1024;

/// A checked, nonempty set of counters.
#[derive(Clone, Copy)]
struct Set {
    base: usize,
    mask: u64,
}

impl Set {
    fn new(base: u64, mask: u64) -> SbiResult<Self> {
        let last = mask
            .checked_ilog2()
            .and_then(|last| base.checked_add(last.into()));
        index(last.ok_or(Error::InvalidParam)?)?;
        Ok(Self {
            base: index(base)?,
            mask,
        })
    }

    fn members(self) -> impl Iterator<Item = usize> {
        (self.base..COUNTERS).filter(move |&index| self.mask & self.bit(index) != 0)
    }

    fn bit(self, index: usize) -> u64 {
        1 << (index - self.base)
    }

    /// Where a member's value stands in the snapshot page.
    fn slot(self, page: u64, index: usize) -> u64 {
        page + snapshot::VALUES + 8 * (index - self.base) as u64
    }
}

fn index(raw: u64) -> SbiResult<usize> {
    usize::try_from(raw)
        .ok()
        .filter(|&index| index < COUNTERS)
        .ok_or(Error::InvalidParam)
}

fn known(flags: u64, all: u64) -> SbiResult<u64> {
    if flags & !all == 0 {
        Ok(flags)
    } else {
        Err(Error::InvalidParam)
    }
}

impl Pmu {
    /// Serves a call by the hart that owns these counters.
    pub fn call(
        &mut self,
        call: Call,
        source: &mut impl Source,
        memory: &impl Memory,
    ) -> SbiResult {
        let [a0, a1, a2, a3, a4, _] = call.args;
        match Function::from_raw(call.function).ok_or(Error::NotSupported)? {
            Function::NumCounters => Ok(COUNTERS as u64),
            Function::CounterInfo => index(a0).map(|_| info::FIRMWARE | 63 << info::WIDTH_SHIFT),
            Function::ConfigMatching => self.configure(Set::new(a0, a1)?, a2, a3, a4, source),
            Function::Start => self.start(Set::new(a0, a1)?, a2, a3, source, memory),
            Function::Stop => self.stop(Set::new(a0, a1)?, a2, source, memory),
            Function::FirmwareRead => {
                index(a0).map(|index| self.counters[index].value(index, source))
            }
            Function::FirmwareReadHigh => index(a0).map(|_| 0),
            Function::SetSnapshot => self.set_snapshot([a0, a1], a2, memory),
            Function::EventInfo => event_info([a0, a1], a2, a3, source, memory),
        }
    }

    fn configure(
        &mut self,
        set: Set,
        flags: u64,
        event: u64,
        data: u64,
        source: &mut impl Source,
    ) -> SbiResult {
        let flags = known(flags, config::ALL)?;
        let selector = Selector {
            event: low_word(known(event, EVENT_MASK.into())?),
            data,
            user: flags & config::INHIBIT_USER == 0,
            supervisor: flags & config::INHIBIT_SUPERVISOR == 0,
        };
        let any = flags & config::SKIP_MATCH != 0;
        let index = set
            .members()
            .find(|&index| any || self.counters[index].selector.is_none());
        let index = index.ok_or(Error::NotSupported)?;

        let counter = &mut self.counters[index];
        // A refusal must not restart it, which would lose its overflow.
        if counter.running && !source.supports(selector) {
            return Err(Error::NotSupported);
        }
        let was_running = counter.stop(index, source);
        let opened = source.open(index, selector);
        if opened.is_ok() {
            (counter.selector, counter.overflowed) = (Some(selector), false);
            if flags & config::CLEAR_VALUE != 0 {
                counter.base = 0;
            }
        }
        if was_running || opened.is_ok() && flags & config::AUTO_START != 0 {
            counter.start(index, source)?;
        }
        opened.map(|()| index as u64)
    }

    fn start(
        &mut self,
        set: Set,
        flags: u64,
        value: u64,
        source: &mut impl Source,
        memory: &impl Memory,
    ) -> SbiResult {
        if flags > start::FROM_SNAPSHOT {
            // A reserved bit, or both ways of setting the value at once.
            return Err(Error::InvalidParam);
        }
        let page = self.page_if(flags == start::FROM_SNAPSHOT)?;
        self.for_each_configured(set, |index, counter| {
            if counter.running {
                return Err(Error::AlreadyStarted);
            }
            if let Some(page) = page {
                counter.base = memory.read(set.slot(page, index));
            } else if flags == start::SET_VALUE {
                counter.base = value;
            }
            counter.start(index, source)
        })
    }

    fn stop(
        &mut self,
        set: Set,
        flags: u64,
        source: &mut impl Source,
        memory: &impl Memory,
    ) -> SbiResult {
        let flags = known(flags, stop::RESET | stop::TAKE_SNAPSHOT)?;
        let page = self.page_if(flags & stop::TAKE_SNAPSHOT != 0)?;
        let result = self.for_each_configured(set, |index, counter| {
            let was_running = counter.stop(index, source);
            if let Some(page) = page {
                memory.write(set.slot(page, index), counter.base);
            }
            if was_running {
                Ok(())
            } else {
                Err(Error::AlreadyStopped)
            }
        });
        if let Some(page) = page {
            let overflowed = set
                .members()
                .filter(|&index| self.counters[index].overflowed);
            memory.write(
                page + snapshot::OVERFLOWED,
                overflowed.map(|index| set.bit(index)).sum(),
            );
        }
        // Linux frees a counter by stopping it a second time, so this holds despite the error.
        if flags & stop::RESET != 0 {
            set.members()
                .for_each(|index| self.counters[index].free(index, source));
        }
        result
    }

    /// Acts on every configured member and returns the first error. Guests name all counters to
    /// reach those in use, so free ones are passed over unless there is no other.
    fn for_each_configured(
        &mut self,
        set: Set,
        mut action: impl FnMut(usize, &mut super::Counter) -> SbiResult<()>,
    ) -> SbiResult {
        let mut result = None;
        for index in set.members() {
            let counter = &mut self.counters[index];
            if counter.selector.is_some() {
                let outcome = action(index, counter);
                result = Some(result.unwrap_or(Ok(())).and(outcome));
            }
        }
        result.unwrap_or(Err(Error::InvalidParam)).map(|()| 0)
    }

    fn page_if(&self, wanted: bool) -> SbiResult<Option<u64>> {
        wanted
            .then(|| self.snapshot_page.ok_or(Error::NoShmem))
            .transpose()
    }

    fn set_snapshot(&mut self, address: [u64; 2], flags: u64, memory: &impl Memory) -> SbiResult {
        known(flags, 0)?;
        self.snapshot_page = match address {
            [u64::MAX, u64::MAX] => None,
            [low, _] if !low.is_multiple_of(snapshot::SIZE) => return Err(Error::InvalidParam),
            _ => Some(shared_memory(memory, address, snapshot::SIZE)?),
        };
        Ok(0)
    }
}

/// An entry is two words: the event index with the answer above it, and the event data.
fn event_info(
    address: [u64; 2],
    entries: u64,
    flags: u64,
    source: &mut impl Source,
    memory: &impl Memory,
) -> SbiResult {
    if flags != 0 || !address[0].is_multiple_of(16) {
        return Err(Error::InvalidParam);
    }
    let table = shared_memory(memory, address, entries.saturating_mul(16))?;
    if entries > MAX_EVENT_INFO_ENTRIES {
        // The error for a limit of the implementation's own ("Shared memory physical address range").
        return Err(Error::Failed);
    }
    for entry in (0..entries).map(|index| table + 16 * index) {
        let event = known(low_word(memory.read(entry)).into(), EVENT_MASK.into())?;
        let selector = Selector {
            event: low_word(event),
            data: memory.read(entry + 8),
            user: true,
            supervisor: true,
        };
        memory.write(entry, event | u64::from(source.supports(selector)) << 32);
    }
    Ok(0)
}
