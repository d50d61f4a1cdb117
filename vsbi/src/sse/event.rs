//! One event's state machine (SBI 3.0, "Software Event States").
//!
//! ```text
//!          register            enable            enter
//! Unused <----------> Registered <-----> Enabled <------> Running
//!         unregister      ^      disable         complete    |
//!                         +------- complete, one-shot -------+
//! ```
//!
//! Being pending is apart from all that: it is set by a raise in any state, and cleared on entry.

use super::context::Interrupted;
use super::host::{Host, Notice, Outcome, Ticket};
use crate::abi::sse::{EventId, State};
use crate::abi::{Error, SbiResult};

/// Who raised an event. Where occurrences merge, the later variant prevails.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A counter that overflowed. Stopping the counter takes the event back.
    Counter,
    /// The guest's `inject` call. A global event waits for its preferred hart.
    Guest,
    /// The host. A global event goes to any hart that is ready rather than wait.
    Host,
}

/// What became of every raise. They always add up:
/// `raised = merged + dropped + delivered + pending`, and
/// `delivered = completed + abandoned + running`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Counts {
    /// Raises by anyone.
    pub raised: u64,
    /// Raises that found the event pending already.
    pub merged: u64,
    /// Raises that no handler will see: sent by the guest to a hart that had not enabled the event,
    /// taken back with their counter, or cleared by a reset.
    pub dropped: u64,
    /// Handlers entered.
    pub delivered: u64,
    /// Handlers that completed.
    pub completed: u64,
    /// Handlers cut short by a hart stop or a reset.
    pub abandoned: u64,
}

/// Orders events by urgency: the lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub priority: u32,
    pub id: EventId,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Event {
    pub id: EventId,
    pub state: State,
    pub priority: u32,
    pub one_shot: bool,
    /// A local event's own hart, or a global event's preferred one.
    pub hart: usize,
    pub entry_pc: u64,
    pub entry_arg: u64,
    pub interrupted: Interrupted,
    pub counts: Counts,
    /// Who raised the pending occurrence, which is always the latest.
    pending: Option<Origin>,
    latest_serial: u64,
    /// The serial and hart of the handler in progress. Set exactly in [`State::Running`].
    running: Option<(u64, usize)>,
}

impl Event {
    pub fn new(id: EventId, hart: usize) -> Self {
        Self {
            id,
            state: State::Unused,
            priority: 0,
            one_shot: false,
            hart,
            entry_pc: 0,
            entry_arg: 0,
            interrupted: Interrupted::default(),
            counts: Counts::default(),
            pending: None,
            latest_serial: 0,
            running: None,
        }
    }

    pub fn rank(&self) -> Rank {
        Rank {
            priority: self.priority,
            id: self.id,
        }
    }

    /// Who raised the pending occurrence, if there is one.
    pub fn origin(&self) -> Option<Origin> {
        self.pending
    }

    pub fn pending_serial(&self) -> Option<u64> {
        self.pending.map(|_| self.latest_serial)
    }

    pub fn running_serial(&self) -> Option<u64> {
        self.running.map(|(serial, _)| serial)
    }

    pub fn running_on(&self) -> Option<usize> {
        self.running.map(|(_, hart)| hart)
    }

    /// Whether it lacks only a hart that can take it.
    pub fn is_ready(&self) -> bool {
        self.pending.is_some() && self.state == State::Enabled
    }

    /// One of the guest's four steps between unused and enabled.
    pub fn step(&mut self, from: State, to: State) -> SbiResult<()> {
        if self.state != from {
            return Err(Error::InvalidState);
        }
        self.state = to;
        Ok(())
    }

    /// Makes the event pending. Also tells whether it was already.
    #[inline]
    pub fn raise(&mut self, origin: Origin) -> (Ticket, bool) {
        let merged = self.pending.is_some();
        self.counts.raised += 1;
        if merged {
            self.counts.merged += 1;
        } else {
            self.latest_serial += 1;
        }
        self.pending = self.pending.max(Some(origin));
        (self.ticket(self.latest_serial), merged)
    }

    /// Counts a raise that is thrown away on arrival.
    pub fn discard_raise(&mut self) {
        self.counts.raised += 1;
        self.counts.dropped += 1;
    }

    pub fn drop_pending(&mut self, host: &impl Host) {
        if self.pending.take().is_some() {
            self.counts.dropped += 1;
            self.ended(self.latest_serial, Outcome::Dropped, host);
        }
    }

    /// Turns the pending occurrence into the running one.
    pub fn begin(&mut self, hart: usize) -> Ticket {
        self.pending = None;
        self.state = State::Running;
        self.running = Some((self.latest_serial, hart));
        self.counts.delivered += 1;
        self.ticket(self.latest_serial)
    }

    pub fn complete(&mut self, host: &impl Host) {
        if let Some((serial, hart)) = self.leave() {
            self.counts.completed += 1;
            self.ended(serial, Outcome::Completed(hart), host);
        }
    }

    /// Ends the handler in progress, if any, because it will never complete.
    pub fn abandon(&mut self, host: &impl Host) {
        if let Some((serial, hart)) = self.leave() {
            self.counts.abandoned += 1;
            self.ended(serial, Outcome::Abandoned(hart), host);
        }
    }

    /// Back to power-on, apart from the record of what happened.
    pub fn reset(&mut self, host: &impl Host) {
        self.abandon(host);
        self.drop_pending(host);
        *self = self.unused();
    }

    /// As at power-on, but with the same counts and serials.
    pub fn unused(&self) -> Self {
        let hart = if self.id.is_global() { 0 } else { self.hart };
        Self {
            counts: self.counts,
            latest_serial: self.latest_serial,
            ..Self::new(self.id, hart)
        }
    }

    /// Back to power-on, but pending if it was. No handler may be in progress.
    pub fn forget_registration(&mut self) {
        *self = Self {
            pending: self.pending,
            ..self.unused()
        };
    }

    fn leave(&mut self) -> Option<(u64, usize)> {
        let running = self.running.take()?;
        self.state = if self.one_shot {
            State::Registered
        } else {
            State::Enabled
        };
        Some(running)
    }

    fn ended(&self, serial: u64, outcome: Outcome, host: &impl Host) {
        host.observe(Notice::Ended {
            ticket: self.ticket(serial),
            outcome,
        });
    }

    fn ticket(&self, serial: u64) -> Ticket {
        let hart = (!self.id.is_global()).then_some(self.hart);
        Ticket {
            event: self.id,
            hart,
            serial,
        }
    }
}
