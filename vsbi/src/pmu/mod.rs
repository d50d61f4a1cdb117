//! One hart's performance counters.
//!
//! They have no CSRs, so they present themselves as firmware counters: 64 bits wide, and read by an
//! SBI call or through the snapshot page. A counter overflows when it wraps through zero, and goes
//! on counting. The model keeps the values; a [`Source`] does the counting.

mod calls;
mod counter;
mod saved;

use crate::abi::{Error, SbiResult};
use counter::Counter;
pub use saved::Saved;

/// How many counters a hart has.
pub const COUNTERS: usize = 8;

/// What a counter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Selector {
    /// The SBI event index: a type and a code.
    pub event: u32,
    /// The event data, which completes a raw event.
    pub data: u64,
    /// Whether to count in user mode. Only a hint.
    pub user: bool,
    /// Whether to count in supervisor mode. Only a hint.
    pub supervisor: bool,
}

/// Does the counting. Every `counter` is below [`COUNTERS`].
pub trait Source {
    /// Whether [`Source::open`] would accept this event.
    fn supports(&mut self, selector: Selector) -> bool;

    /// Prepares a counter that is not running, in place of what it counted before. On failure the
    /// counter is left as it was.
    fn open(&mut self, counter: usize, selector: Selector) -> SbiResult<()>;

    /// Frees a counter that is not running.
    fn close(&mut self, counter: usize);

    /// Starts counting from zero. Once `alarm` events are counted, the hart's thread must call
    /// [`Pmu::poll`]; calling it at other times is harmless.
    fn start(&mut self, counter: usize, alarm: u64) -> SbiResult<()>;

    /// The events counted since the start.
    fn elapsed(&mut self, counter: usize) -> u64;

    /// Stops counting, and returns the events counted since the start.
    fn stop(&mut self, counter: usize) -> u64;

    /// Says that a running counter's alarm has been heard, for a source whose alarms repeat.
    fn silence(&mut self, counter: usize) {
        let _ = counter;
    }
}

/// One hart's counters. Only that hart's thread touches them.
#[derive(Clone, Debug, Default)]
pub struct Pmu {
    counters: [Counter; COUNTERS],
    snapshot_page: Option<u64>,
    paused: bool,
}

impl Pmu {
    /// Looks for running counters that have wrapped since the last look. If there are any, the
    /// caller raises the overflow event.
    pub fn poll(&mut self, source: &mut impl Source) -> bool {
        if self.paused {
            return false;
        }
        let counters = self.counters.iter_mut().enumerate();
        counters.fold(false, |any, (index, counter)| {
            counter.poll(index, source) | any
        })
    }

    /// Holds every value still while the hart does not run, unseen by the guest. The result is as
    /// for [`Pmu::poll`]. Serve no call until [`Pmu::resume`].
    pub fn pause(&mut self, source: &mut impl Source) -> bool {
        if core::mem::replace(&mut self.paused, true) {
            return false;
        }
        let counters = self.counters.iter_mut().enumerate();
        counters.fold(false, |any, (index, counter)| {
            counter.hold(index, source) | any
        })
    }

    /// Lets the running counters count on.
    pub fn resume(&mut self, source: &mut impl Source) -> SbiResult<()> {
        let was_paused = core::mem::take(&mut self.paused);
        let counters = self.counters.iter().enumerate();
        let mut held = counters.filter(|(_, counter)| was_paused && counter.running);
        held.try_for_each(|(index, counter)| counter.release(index, source))
    }

    /// Whether a running counter has overflowed. When a call makes this false, the caller withdraws
    /// a pending overflow event, as Linux's driver expects of a counter stop.
    pub fn has_overflow(&self) -> bool {
        self.counters
            .iter()
            .any(|counter| counter.running && counter.overflowed)
    }

    /// Shows a counter as overflowed until it is next started, whatever its value.
    pub fn force_overflow(&mut self, counter: usize) -> SbiResult<()> {
        self.counters
            .get_mut(counter)
            .ok_or(Error::InvalidParam)?
            .overflowed = true;
        Ok(())
    }

    /// Frees every counter and forgets the snapshot page.
    pub fn reset(&mut self, source: &mut impl Source) {
        for (index, counter) in self.counters.iter_mut().enumerate() {
            if !self.paused {
                counter.stop(index, source);
            }
            counter.free(index, source);
        }
        *self = Self {
            paused: self.paused,
            ..Self::default()
        };
    }
}
