//! The SSE state machine of a whole machine.
//!
//! Each hart has a lock of its own, which is all that its local events need. Global events share
//! one more. Whoever takes both takes the global one first, and nobody holds two harts' locks.

mod attributes;
mod calls;
mod context;
mod delivery;
mod event;
mod host;
mod lifecycle;
mod report;
mod saved;
mod takeover;

use alloc::{boxed::Box, vec::Vec};

pub use calls::Reply;
pub use event::{Counts, Origin};
pub use host::{Host, Lock, Notice, Outcome, Ticket};
pub use report::{EventReport, HartReport, Obstacle, Progress};
pub use saved::Saved;

use crate::abi::sse::EventId;
use crate::abi::{Error, SbiResult};
use event::{Event, Rank};

/// Every event of a machine whose harts are numbered from 0.
///
/// A method that takes a `hart` to act as panics if there is no such hart. Numbers that come from
/// the guest are checked.
pub struct Sse<H: Host> {
    host: H,
    harts: Box<[H::Lock<Hart>]>,
    globals: H::Lock<Vec<Event>>,
}

/// One hart's share of the state.
#[derive(Clone, Debug)]
struct Hart {
    events: Vec<Event>,
    /// The handlers in progress, outermost first. Each outranks the one before it.
    running: Vec<Rank>,
    masked: bool,
    stopped: bool,
    /// A global event may be waiting, so the next delivery has to take the global lock.
    look_at_globals: bool,
}

/// What came of raising an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Raised {
    /// The occurrence that will serve this raise.
    pub ticket: Ticket,
    /// The event was pending already, and its handler runs once for both.
    pub merged: bool,
    /// What keeps it from being entered right now.
    pub obstacle: Option<Obstacle>,
}

impl<H: Host> Sse<H> {
    /// A machine at power-on that offers `events`: every hart is started and masked.
    pub fn new(host: H, harts: usize, events: &[EventId]) -> Self {
        let events = |global, hart| {
            let wanted = events.iter().filter(|id| id.is_global() == global);
            wanted.map(|&id| Event::new(id, hart)).collect()
        };
        let hart = |hart| Hart {
            events: events(false, hart),
            running: Vec::new(),
            masked: true,
            stopped: false,
            look_at_globals: false,
        };
        Self {
            host,
            harts: (0..harts).map(hart).map(Lock::new).collect(),
            globals: Lock::new(events(true, 0)),
        }
    }

    /// The host that the model was made with.
    pub fn host(&self) -> &H {
        &self.host
    }

    /// Raises an event from outside the guest, and kicks the hart that is to take it. The event
    /// stays pending, in whatever state, until it can be entered. A global event ignores `hart`.
    pub fn raise(&self, id: EventId, hart: usize, origin: Origin) -> SbiResult<Raised> {
        let (ticket, merged, obstacle);
        if id.is_global() {
            let mut globals = self.globals.lock();
            let event = find(&mut globals, id)?;
            (ticket, merged) = event.raise(origin);
            obstacle = self.global_obstacle(event);
            self.route(&globals);
        } else {
            let mut local = self.harts.get(hart).ok_or(Error::InvalidParam)?.lock();
            let event = find(&mut local.events, id)?;
            (ticket, merged) = event.raise(origin);
            let event = *event;
            obstacle = local.obstacle(&event);
            drop(local);
            // Whatever stands in the way is lifted by the hart itself, which then delivers.
            if obstacle.is_none() {
                self.host.kick(hart);
            }
        }
        Ok(Raised {
            ticket,
            merged,
            obstacle,
        })
    }

    /// Takes back a pending overflow whose counters have all been stopped. An occurrence that
    /// somebody injected stays.
    pub fn withdraw_overflow(&self, hart: usize) {
        let mut local = self.harts[hart].lock();
        if let Ok(event) = find(&mut local.events, EventId::PMU_OVERFLOW)
            && event.origin() == Some(Origin::Counter)
        {
            event.drop_pending(&self.host);
        }
    }

    /// Runs `action` on the event that `id` means to `hart`, under the lock that guards it.
    #[inline(always)]
    fn with_event<T>(
        &self,
        hart: usize,
        id: EventId,
        action: impl FnOnce(&mut Event) -> SbiResult<T>,
    ) -> SbiResult<T> {
        if !id.is_global() {
            return action(find(&mut self.harts[hart].lock().events, id)?);
        }
        self.with_global_event(id, action)
    }

    #[inline(never)]
    fn with_global_event<T>(
        &self,
        id: EventId,
        action: impl FnOnce(&mut Event) -> SbiResult<T>,
    ) -> SbiResult<T> {
        let mut globals = self.globals.lock();
        let event = find(&mut globals, id)?;
        let was_ready = event.is_ready();
        let result = action(event);
        if event.is_ready() && !was_ready {
            self.route(&globals);
        }
        result
    }
}

#[inline(always)]
fn find(events: &mut [Event], id: EventId) -> SbiResult<&mut Event> {
    events
        .iter_mut()
        .find(|event| event.id == id)
        .ok_or_else(|| match id.name() {
            Some(_) => Error::NotSupported,
            None => Error::InvalidParam,
        })
}
