//! The guest's ten functions.

use super::attributes::Buffer;
use super::event::Origin;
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
    /// This event's handler completed, and the hart resumes what it interrupted. `a0` and `a1`
    /// must stay as they were at the call.
    Resumed(EventId),
}

impl<H: Host> Sse<H> {
    /// Serves a call by `hart`. Follow it with [`Sse::deliver`]: an event that the call made ready
    /// is entered before the call returns.
    pub fn call(
        &self,
        hart: usize,
        call: Call,
        regs: &mut impl Registers,
        memory: &impl Memory,
    ) -> Reply {
        let [event, a1, a2, a3, a4, _] = call.args;
        let id = EventId(low_word(event));
        let step = |from, to| self.with_fresh_event(hart, id, |event| event.step(from, to));
        let buffer = || Buffer::new(memory, a1, a2, [a3, a4]);
        let result = match Function::from_raw(call.function) {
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
            Some(Function::Complete) => return self.complete(hart, regs),
            Some(Function::Inject) => self.inject(hart, id, a1),
            Some(Function::HartUnmask) => self.set_masked(hart, false, Error::AlreadyStarted),
            Some(Function::HartMask) => self.set_masked(hart, true, Error::AlreadyStopped),
            None => Err(Error::NotSupported),
        };
        Reply::Return(result.map(|()| 0))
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

    fn complete(&self, hart: usize, regs: &mut impl Registers) -> Reply {
        let Some(innermost) = self.harts[hart].lock().running.pop() else {
            return Reply::Return(Ok(0));
        };
        let saved = self.with_event(hart, innermost.id, |event| {
            event.complete(&self.host);
            Ok(event.interrupted)
        });
        match saved {
            Ok(saved) => context::resume(regs, &saved),
            Err(error) => return Reply::Return(Err(error)),
        }
        Reply::Resumed(innermost.id)
    }

    /// An event that is not enabled cannot be injected. Like OpenSBI, we say so only to a hart that
    /// aims at itself; the rest is counted as dropped.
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
    fn with_fresh_event<T>(
        &self,
        hart: usize,
        id: EventId,
        action: impl FnOnce(&mut super::Event) -> SbiResult<T>,
    ) -> SbiResult<T> {
        if id.is_global() {
            let event = *find(&mut self.globals.lock(), id)?;
            let preferred = self.harts[event.hart].lock().stopped.then_some(event.hart);
            if let Some(other) = event
                .running_on()
                .or(preferred)
                .filter(|&other| other != hart)
            {
                self.host.refresh(hart, other);
            }
        }
        self.with_event(hart, id, action)
    }
}

/// Checks a hart ID that came from the guest.
pub(super) fn hart_id(raw: u64, harts: usize) -> SbiResult<usize> {
    usize::try_from(raw)
        .ok()
        .filter(|&hart| hart < harts)
        .ok_or(Error::InvalidParam)
}
