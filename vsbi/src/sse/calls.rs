//! The guest's ten functions.

use super::attributes::Buffer;
use super::event::{Event, Origin};
use super::host::{Host, Lock};
use super::{Sse, context, find};
use crate::abi::sse::{EventId, Function, State};
use crate::abi::{Error, SbiResult, low_word};
use crate::platform::{Call, Memory, Registers};

/// How a call goes back to the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// To the instruction after the `ecall`, with this in `a0` and `a1`.
    Return(SbiResult),
    /// A handler completed, and the hart resumes what it interrupted. `a0` and `a1` must stay as
    /// they were at the call.
    Resumed {
        /// The handler's event.
        event: EventId,
        /// Another event may be waiting. If not, [`Sse::deliver`] would find nothing.
        more: bool,
    },
}

impl<H: Host> Sse<H> {
    /// Serves a call by `hart`. Follow it with [`Sse::deliver`]: an event that the call made ready
    /// is entered before the call returns.
    #[inline(always)]
    pub fn call(
        &self,
        hart: usize,
        call: Call,
        regs: &mut impl Registers,
        memory: &impl Memory,
    ) -> Reply {
        let result = if call.function == Function::Complete as u64 {
            return self.complete(hart, regs);
        } else if call.function == Function::Inject as u64 {
            self.inject(hart, EventId(low_word(call.args[0])), call.args[1])
        } else {
            self.configure(hart, call, memory)
        };
        Reply::Return(result.map(|()| 0))
    }

    /// The other eight functions, which are kept out of the way of an event.
    #[inline(never)]
    fn configure(&self, hart: usize, call: Call, memory: &impl Memory) -> SbiResult<()> {
        let [event, a1, a2, a3, a4, _] = call.args;
        let id = EventId(low_word(event));
        let step = |from, to| self.with_fresh_event(hart, id, |event| event.step(from, to));
        let buffer = || Buffer::new(memory, a1, a2, [a3, a4]);
        match Function::from_raw(call.function) {
            Some(Function::ReadAttrs) => buffer().and_then(|buffer| {
                self.with_fresh_event(hart, id, |event| {
                    event.read_attributes(memory, &buffer);
                    Ok(())
                })
            }),
            Some(Function::WriteAttrs) => buffer().and_then(|buffer| {
                self.with_fresh_event(hart, id, |event| {
                    event.write_attributes(memory, &buffer, hart, self.harts.len())
                })
            }),
            Some(Function::Register) => self.register(hart, id, a1, a2),
            Some(Function::Unregister) => step(State::Registered, State::Unused),
            Some(Function::Enable) => step(State::Registered, State::Enabled),
            Some(Function::Disable) => step(State::Enabled, State::Registered),
            Some(Function::HartUnmask) => self.set_masked(hart, false, Error::AlreadyStarted),
            Some(Function::HartMask) => self.set_masked(hart, true, Error::AlreadyStopped),
            Some(Function::Complete | Function::Inject) | None => Err(Error::NotSupported),
        }
    }

    fn register(&self, hart: usize, id: EventId, entry_pc: u64, entry_arg: u64) -> SbiResult<()> {
        if !entry_pc.is_multiple_of(2) {
            return Err(Error::InvalidParam);
        }
        self.with_fresh_event(hart, id, |event| {
            event.step(State::Unused, State::Registered)?;
            (event.entry_pc, event.entry_arg) = (entry_pc, entry_arg);
            Ok(())
        })
    }

    #[inline(always)]
    fn complete(&self, hart: usize, regs: &mut impl Registers) -> Reply {
        let mut local = self.harts[hart].lock();
        let Some(id) = local.running.pop().map(|innermost| innermost.id) else {
            return Reply::Return(Ok(0));
        };
        let finish = |event: &mut Event| {
            event.complete(&self.host);
            Ok(event.interrupted)
        };
        let (saved, more) = if id.is_global() {
            drop(local);
            (self.with_global_event(id, finish), true)
        } else {
            let saved = find(&mut local.events, id).and_then(finish);
            let more = local.look_at_globals || local.events.iter().any(Event::is_ready);
            drop(local);
            (saved, more)
        };
        match saved {
            Ok(saved) => context::resume(regs, &saved),
            Err(error) => return Reply::Return(Err(error)),
        }
        Reply::Resumed { event: id, more }
    }

    /// An event that is not enabled cannot be injected. Like OpenSBI, we say so only to a hart that
    /// aims at itself; the rest is counted as dropped.
    #[inline(always)]
    fn inject(&self, caller: usize, id: EventId, target: u64) -> SbiResult<()> {
        let owner = if id.is_global() {
            caller
        } else {
            hart_id(target, self.harts.len())?
        };
        let ready = self.with_fresh_event(owner, id, |event| {
            if event.state >= State::Enabled {
                event.raise(Origin::Guest);
            } else if event.hart == caller {
                return Err(Error::InvalidState);
            } else {
                event.discard_raise();
            }
            Ok(event.is_ready())
        })?;
        if ready && owner != caller {
            self.host.kick(owner);
        }
        Ok(())
    }

    fn set_masked(&self, hart: usize, masked: bool, if_already: Error) -> SbiResult<()> {
        let was = core::mem::replace(&mut self.harts[hart].lock().masked, masked);
        if was == masked {
            Err(if_already)
        } else {
            Ok(())
        }
    }

    /// [`Sse::with_event`], once any stop or start that bears on a global event is known: that of
    /// the hart it runs on, or that of a preferred hart last seen stopped.
    #[inline(always)]
    fn with_fresh_event<T>(
        &self,
        hart: usize,
        id: EventId,
        action: impl FnOnce(&mut Event) -> SbiResult<T>,
    ) -> SbiResult<T> {
        if id.is_global() {
            self.refresh_for(hart, id)?;
        }
        self.with_event(hart, id, action)
    }

    #[inline(never)]
    fn refresh_for(&self, hart: usize, global: EventId) -> SbiResult<()> {
        let event = *find(&mut self.globals.lock(), global)?;
        let preferred = self.harts[event.hart].lock().stopped.then_some(event.hart);
        let other = event.running_on().or(preferred);
        if let Some(other) = other.filter(|&other| other != hart) {
            self.host.refresh(hart, other);
        }
        Ok(())
    }
}

/// Checks a hart ID that came from the guest.
pub(super) fn hart_id(raw: u64, harts: usize) -> SbiResult<usize> {
    usize::try_from(raw)
        .ok()
        .filter(|&hart| hart < harts)
        .ok_or(Error::InvalidParam)
}
