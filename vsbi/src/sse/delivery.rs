//! Choosing which event a hart enters, and which hart a global event goes to.

use super::event::{Event, Origin};
use super::host::{Host, Lock, Notice};
use super::{Hart, Sse, context};
use crate::abi::sse::EventId;
use crate::platform::{Reg, Registers};

impl<H: Host> Sse<H> {
    /// The delivery point. Enters the most urgent event that `hart` can take now, if there is one.
    /// The hart's own thread calls it after every SSE call and every kick.
    #[inline(always)]
    pub fn deliver(&self, hart: usize, regs: &mut impl Registers) -> Option<EventId> {
        let mut local = self.harts[hart].lock();
        if !local.look_at_globals {
            return self.enter_best(hart, &mut local, None, regs);
        }
        drop(local);
        self.deliver_with_globals(hart, regs)
    }

    #[inline(never)]
    fn deliver_with_globals(&self, hart: usize, regs: &mut impl Registers) -> Option<EventId> {
        let mut globals = self.globals.lock();
        let ours = globals
            .iter_mut()
            .filter(|event| self.target(event) == Some(hart));
        let global = ours.min_by_key(|event| event.rank());
        let mut local = self.harts[hart].lock();
        let entered = self.enter_best(hart, &mut local, global, regs);
        local.look_at_globals = globals.iter().any(Event::is_ready);
        drop(local);
        // What was meant for this hart and is left over may suit another one.
        self.kick_targets(&globals, Some(hart));
        entered
    }

    #[inline(always)]
    fn enter_best(
        &self,
        hart: usize,
        local: &mut Hart,
        global: Option<&mut Event>,
        regs: &mut impl Registers,
    ) -> Option<EventId> {
        if local.masked || local.stopped {
            return None;
        }
        let mut best = global;
        for event in &mut local.events {
            if event.is_ready() && best.as_ref().is_none_or(|best| event.rank() < best.rank()) {
                best = Some(event);
            }
        }
        let event = best?;
        if local
            .running
            .last()
            .is_some_and(|&innermost| innermost < event.rank())
        {
            return None;
        }
        local.running.push(event.rank());
        let (ticket, pc) = (event.begin(hart), regs.get(Reg::Pc));
        event.interrupted = context::enter(regs, hart, event.entry_pc, event.entry_arg);
        self.host.observe(Notice::Entered { ticket, hart, pc });
        Some(event.id)
    }

    /// Tells the harts about global events that are ready. Every hart is told to look, since the one
    /// that ends up taking an event may be one that cannot yet.
    pub(super) fn route(&self, globals: &[Event]) {
        if globals.iter().any(Event::is_ready) {
            for hart in &self.harts {
                hart.lock().look_at_globals = true;
            }
            self.kick_targets(globals, None);
        }
    }

    fn kick_targets(&self, globals: &[Event], except: Option<usize>) {
        let targets = globals.iter().filter_map(|event| self.target(event));
        targets
            .filter(|&hart| Some(hart) != except)
            .for_each(|hart| self.host.kick(hart));
    }

    /// The hart that is to take a global event, if the event is ready and a hart can be named.
    fn target(&self, event: &Event) -> Option<usize> {
        if !event.is_ready() {
            return None;
        }
        if self.is_bound(event) {
            Some(event.hart)
        } else {
            self.able_hart(event)
        }
    }

    /// The guest's own injection waits for the preferred hart even while that hart is masked, which
    /// kvm-unit-tests relies on.
    pub(super) fn is_bound(&self, event: &Event) -> bool {
        event.origin() == Some(Origin::Guest) && !self.harts[event.hart].lock().stopped
    }

    /// A hart that could enter `event` now, the preferred one before the others.
    pub(super) fn able_hart(&self, event: &Event) -> Option<usize> {
        let mut harts = [event.hart].into_iter().chain(0..self.harts.len());
        harts.find(|&hart| self.harts[hart].lock().obstacle(event).is_none())
    }
}
