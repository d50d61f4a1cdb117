//! One counter's value and overflow bit.

use super::{Selector, Source};
use crate::abi::SbiResult;

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Counter {
    /// What it counts; `None` while it is free.
    pub selector: Option<Selector>,
    /// Its value or, while it runs, its value at the start.
    pub base: u64,
    pub running: bool,
    /// Like Sscofpmf's OF bit: it stays set, and raises nothing further, until the next start.
    pub overflowed: bool,
}

impl Counter {
    pub fn value(&self, index: usize, source: &mut impl Source) -> u64 {
        let elapsed = if self.running {
            source.elapsed(index)
        } else {
            0
        };
        self.base.wrapping_add(elapsed)
    }

    pub fn start(&mut self, index: usize, source: &mut impl Source) -> SbiResult<()> {
        self.release(index, source)?;
        (self.running, self.overflowed) = (true, false);
        Ok(())
    }

    /// Also tells whether it was running.
    pub fn stop(&mut self, index: usize, source: &mut impl Source) -> bool {
        self.hold(index, source);
        core::mem::take(&mut self.running)
    }

    /// Has the source count on from the value.
    pub fn release(&self, index: usize, source: &mut impl Source) -> SbiResult<()> {
        source.start(index, (u64::MAX - self.base).saturating_add(1))
    }

    /// Stops the source of a running counter. Tells whether it has overflowed just now.
    pub fn hold(&mut self, index: usize, source: &mut impl Source) -> bool {
        if !self.running {
            return false;
        }
        let wrapped;
        (self.base, wrapped) = self.base.overflowing_add(source.stop(index));
        wrapped && !core::mem::replace(&mut self.overflowed, true)
    }

    pub fn free(&mut self, index: usize, source: &mut impl Source) {
        if self.selector.take().is_some() {
            source.close(index);
        }
        self.overflowed = false;
    }

    /// Whether it has overflowed just now.
    pub fn poll(&mut self, index: usize, source: &mut impl Source) -> bool {
        if !self.running {
            return false;
        }
        if self.overflowed {
            source.silence(index);
            return false;
        }
        self.overflowed = self.base.checked_add(source.elapsed(index)).is_none();
        self.overflowed
    }
}
