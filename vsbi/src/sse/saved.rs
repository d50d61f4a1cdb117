//! The events as plain data, for a snapshot. Data that comes back is not trusted.

use alloc::vec::Vec;
use core::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::context::Interrupted;
use super::event::{Counts, Event, Origin};
use super::host::{Host, Lock};
use super::{Hart, Sse};
use crate::Unsound;
use crate::abi::sse::{State, flags};

/// Everything that the guest or the host can see of the events.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    harts: Vec<SavedHart>,
    globals: Vec<SavedEvent>,
}

/// The order of nested handlers is left out: it is that of their ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedHart {
    masked: bool,
    events: Vec<SavedEvent>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedEvent {
    id: u32,
    state: u64,
    priority: u32,
    one_shot: bool,
    hart: usize,
    entry_pc: u64,
    entry_arg: u64,
    interrupted: Interrupted,
    pending: Option<Origin>,
    running_on: Option<usize>,
    counts: Counts,
}

impl SavedEvent {
    fn of(event: &Event) -> Self {
        Self {
            id: event.id.0,
            state: event.state as u64,
            priority: event.priority,
            one_shot: event.one_shot,
            hart: event.hart,
            entry_pc: event.entry_pc,
            entry_arg: event.entry_arg,
            interrupted: event.interrupted,
            pending: event.origin(),
            running_on: event.running_on(),
            counts: event.counts,
        }
    }

    /// `present` as it was when saved. Its occurrences get new serials, so that no ticket from
    /// before names one of them.
    fn revive(&self, present: &Event, harts: usize) -> Result<Event, Unsound> {
        let state = State::from_raw(self.state).ok_or(Unsound("an event has no known state"))?;
        let may_use = |hart| match present.id.is_global() {
            true => hart < harts,
            false => hart == present.hart,
        };
        Unsound::unless(self.id == present.id.0, "other events are offered")?;
        Unsound::unless(
            may_use(self.hart) && self.running_on.is_none_or(may_use),
            "an event is on the wrong hart",
        )?;
        Unsound::unless(
            self.running_on.is_some() == (state == State::Running),
            "an event's state contradicts its handler's",
        )?;
        Unsound::unless(
            self.entry_pc.is_multiple_of(2) && self.interrupted.flags & !flags::ALL == 0,
            "an event has an attribute that no guest can set",
        )?;
        Unsound::unless(self.counts_add_up(), "an event's counts do not add up")?;

        let mut event = present.unused();
        if let Some(hart) = self.running_on {
            event.raise(Origin::Host);
            event.begin(hart);
        }
        if let Some(origin) = self.pending {
            event.raise(origin);
        }
        (event.state, event.hart, event.counts) = (state, self.hart, self.counts);
        (event.priority, event.one_shot) = (self.priority, self.one_shot);
        (event.entry_pc, event.entry_arg) = (self.entry_pc, self.entry_arg);
        event.interrupted = self.interrupted;
        Ok(event)
    }

    /// They must also leave room to count on.
    fn counts_add_up(&self) -> bool {
        let counts = self.counts;
        let sum = |parts: &[u64]| parts.iter().copied().fold(0, u64::saturating_add);
        let (pending, running) = (self.pending.is_some(), self.running_on.is_some());
        let raised = [
            counts.merged,
            counts.dropped,
            counts.delivered,
            pending.into(),
        ];
        counts.raised < 1 << 63
            && counts.raised == sum(&raised)
            && counts.delivered == sum(&[counts.completed, counts.abandoned, running.into()])
    }
}

impl<H: Host> Sse<H> {
    /// The state of every event. No hart may be in the model. Which harts are stopped is the
    /// host's to save.
    pub fn save(&self) -> Saved {
        let hart = |hart: &H::Lock<Hart>| {
            let local = hart.lock();
            SavedHart {
                masked: local.masked,
                events: local.events.iter().map(SavedEvent::of).collect(),
            }
        };
        let globals = self.globals.lock();
        Saved {
            harts: self.harts.iter().map(hart).collect(),
            globals: globals.iter().map(SavedEvent::of).collect(),
        }
    }

    /// Goes back to a saved state, counts included, or fails and changes nothing. What was pending
    /// or running ends as in a reset. No hart may be in the model.
    pub fn restore(&self, saved: &Saved) -> Result<(), Unsound> {
        let harts = self.harts.len();
        let revive = |saved: &[SavedEvent], present: &[Event]| {
            Unsound::unless(saved.len() == present.len(), "other events are offered")?;
            let pairs = saved.iter().zip(present);
            pairs
                .map(|(saved, present)| saved.revive(present, harts))
                .collect::<Result<Vec<_>, _>>()
        };
        Unsound::unless(saved.harts.len() == harts, "the events are for other harts")?;
        let revived = revive(&saved.globals, &self.globals.lock())?;
        let locals = (saved.harts.iter().zip(&self.harts))
            .map(|(saved, hart)| revive(&saved.events, &hart.lock().events))
            .collect::<Result<Vec<_>, _>>()?;

        self.reset();
        let mut globals = self.globals.lock();
        *globals = revived;
        for (hart, events) in locals.into_iter().enumerate() {
            let all = events.iter().chain(globals.iter());
            let mut running: Vec<_> = all
                .filter(|event| event.running_on() == Some(hart))
                .map(Event::rank)
                .collect();
            running.sort_by_key(|&rank| Reverse(rank));
            let mut local = self.harts[hart].lock();
            (local.events, local.running) = (events, running);
            local.masked = saved.harts[hart].masked;
        }
        self.route(&globals);
        Ok(())
    }
}
