//! A hart's counters as plain data, for a snapshot. Data that comes back is not trusted.

use serde::{Deserialize, Serialize};

use super::calls::EVENT_MASK;
use super::{COUNTERS, Counter, Pmu, Source};
use crate::Unsound;
use crate::abi::pmu::snapshot;
use crate::platform::Memory;

/// One hart's counters, with their values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    counters: [Counter; COUNTERS],
    snapshot_page: Option<u64>,
}

impl Pmu {
    /// The counters as [`Pmu::pause`] left them.
    pub fn save(&self) -> Saved {
        Saved {
            counters: self.counters,
            snapshot_page: self.snapshot_page,
        }
    }

    /// Goes back to a saved state, and is paused. After a failure some counters may be left free.
    pub fn restore(
        &mut self,
        saved: &Saved,
        source: &mut impl Source,
        memory: &impl Memory,
    ) -> Result<(), Unsound> {
        let is_page = |page: u64| {
            page.is_multiple_of(snapshot::SIZE) && memory.contains(page, snapshot::SIZE)
        };
        Unsound::unless(
            saved.snapshot_page.is_none_or(is_page),
            "the counters' shared page is not a page of RAM",
        )?;
        self.reset(source);
        (self.paused, self.snapshot_page) = (true, saved.snapshot_page);
        for (index, counter) in saved.counters.iter().enumerate() {
            match counter.selector {
                Some(selector) => Unsound::unless(
                    selector.event <= EVENT_MASK && source.open(index, selector).is_ok(),
                    "a counter counts an event that cannot be counted here",
                )?,
                None => Unsound::unless(!counter.running, "a free counter is running")?,
            }
            self.counters[index] = *counter;
        }
        Ok(())
    }
}
