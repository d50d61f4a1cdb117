//! Looking at the model from outside: states, counts, and why an event is waiting.

use alloc::vec::Vec;

use super::event::{Counts, Event};
use super::host::{Host, Lock, Ticket};
use super::{Hart, Sse, find};
use crate::abi::sse::{EventId, State};
use crate::abi::{Error, SbiResult};

/// Why an event cannot be entered now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// Its hart is stopped.
    HartStopped,
    /// It has no handler.
    Unregistered,
    /// It has a handler, but is not enabled.
    Disabled,
    /// Its hart takes no events.
    Masked,
    /// The handler of this event has yet to complete: its own, or a more urgent one's.
    HandlerRunning(EventId),
}

/// Where an occurrence stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It is pending. With no obstacle, it waits only for its hart to be run.
    Pending(Option<Obstacle>),
    /// Its handler is running on this hart.
    Running(usize),
    /// It is over.
    Ended,
}

/// One event, as it stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EventReport {
    /// Which event.
    pub id: EventId,
    /// Its state.
    pub state: State,
    /// Whether it is pending.
    pub pending: bool,
    /// Its priority; lower is more urgent.
    pub priority: u32,
    /// Whether completion disables it.
    pub one_shot: bool,
    /// A local event's own hart, or a global event's preferred one.
    pub hart: usize,
    /// The hart that its handler is running on.
    pub running_on: Option<usize>,
    /// What became of its raises.
    pub counts: Counts,
}

/// One hart, as it stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HartReport {
    /// Whether it takes no events.
    pub masked: bool,
    /// Whether it is stopped, as far as the model has been told.
    pub stopped: bool,
    /// Its local events.
    pub events: Vec<EventReport>,
}

impl<H: Host> Sse<H> {
    /// How many harts the machine has.
    pub fn hart_count(&self) -> usize {
        self.harts.len()
    }

    /// One hart and its local events.
    pub fn hart_report(&self, hart: usize) -> HartReport {
        let local = self.harts[hart].lock();
        let events = local.events.iter().map(Event::report).collect();
        HartReport {
            masked: local.masked,
            stopped: local.stopped,
            events,
        }
    }

    /// The global events.
    pub fn global_report(&self) -> Vec<EventReport> {
        self.globals.lock().iter().map(Event::report).collect()
    }

    /// What would keep an event from being entered if it were raised now. A global event ignores
    /// `hart`. Fails if the event is not offered or there is no such hart.
    pub fn obstacle(&self, id: EventId, hart: usize) -> SbiResult<Option<Obstacle>> {
        Ok(self.inspect(id, hart)?.1)
    }

    /// The hart that would take a global event if the host raised it now.
    pub fn taker(&self, id: EventId) -> Option<usize> {
        let mut globals = self.globals.lock();
        self.able_hart(find(&mut globals, id).ok()?)
    }

    /// Where an occurrence stands.
    pub fn progress(&self, ticket: Ticket) -> Progress {
        let serial = Some(ticket.serial);
        match self.inspect(ticket.event, ticket.hart.unwrap_or(0)) {
            Ok((event, obstacle)) if event.pending_serial() == serial => {
                Progress::Pending(obstacle)
            }
            Ok((event, _)) if event.running_serial() == serial => event
                .running_on()
                .map_or(Progress::Ended, Progress::Running),
            _ => Progress::Ended,
        }
    }

    fn inspect(&self, id: EventId, hart: usize) -> SbiResult<(Event, Option<Obstacle>)> {
        if id.is_global() {
            let mut globals = self.globals.lock();
            let event = find(&mut globals, id)?;
            return Ok((*event, self.global_obstacle(event)));
        }
        let mut local = self.harts.get(hart).ok_or(Error::InvalidParam)?.lock();
        let event = *find(&mut local.events, id)?;
        Ok((event, local.obstacle(&event)))
    }

    /// Where no hart can take a global event, the preferred hart's reason stands for all, or the
    /// first started hart's if that one is stopped.
    pub(super) fn global_obstacle(&self, event: &Event) -> Option<Obstacle> {
        if !self.is_bound(event) && self.able_hart(event).is_some() {
            return None;
        }
        let harts = [event.hart].into_iter().chain(0..self.harts.len());
        let mut reasons = harts.map(|hart| self.harts[hart].lock().obstacle(event));
        let stopped = Some(Obstacle::HartStopped);
        reasons.find(|&reason| reason != stopped).unwrap_or(stopped)
    }
}

impl Hart {
    /// What keeps this hart from entering `event`.
    pub(super) fn obstacle(&self, event: &Event) -> Option<Obstacle> {
        match event.state {
            _ if self.stopped => Some(Obstacle::HartStopped),
            State::Unused => Some(Obstacle::Unregistered),
            State::Registered => Some(Obstacle::Disabled),
            State::Running => Some(Obstacle::HandlerRunning(event.id)),
            State::Enabled if self.masked => Some(Obstacle::Masked),
            State::Enabled => {
                let urgent = self
                    .running
                    .last()
                    .filter(|&&innermost| innermost < event.rank());
                urgent.map(|innermost| Obstacle::HandlerRunning(innermost.id))
            }
        }
    }
}

impl Event {
    fn report(&self) -> EventReport {
        EventReport {
            id: self.id,
            state: self.state,
            pending: self.origin().is_some(),
            priority: self.priority,
            one_shot: self.one_shot,
            hart: self.hart,
            running_on: self.running_on(),
            counts: self.counts,
        }
    }
}
