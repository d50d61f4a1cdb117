//! Reading and writing an event's attributes. Errors come in the order that guests test for:
//! count, range, address, event, and then each attribute in turn.

use super::event::Event;
use crate::abi::sse::{Attribute, State, config, flags, status};
use crate::abi::{Error, SbiResult, low_word};
use crate::platform::{Memory, shared_memory};

/// A run of attributes, and the checked guest buffer that holds their values.
pub(super) struct Buffer {
    attributes: &'static [Attribute],
    address: u64,
}

impl Buffer {
    pub fn new(memory: &impl Memory, first: u64, count: u64, address: [u64; 2]) -> SbiResult<Self> {
        let (first, count) = (low_word(first) as usize, low_word(count));
        if count == 0 {
            return Err(Error::InvalidParam);
        }
        let attributes = Attribute::ALL
            .get(first..)
            .and_then(|rest| rest.get(..count as usize));
        Ok(Self {
            attributes: attributes.ok_or(Error::BadRange)?,
            address: shared_memory(memory, address, 8 * u64::from(count))?,
        })
    }

    /// Values are packed from the buffer's start. The specification's text says otherwise, but no
    /// implementation or guest follows it.
    fn slots(&self) -> impl Iterator<Item = (Attribute, u64)> {
        (0..)
            .zip(self.attributes)
            .map(|(index, &attribute)| (attribute, self.address + 8 * index))
    }
}

impl Event {
    pub(super) fn read_attributes(&self, memory: &impl Memory, buffer: &Buffer) {
        for (attribute, address) in buffer.slots() {
            memory.write(address, self.attribute(attribute));
        }
    }

    /// All or nothing. Each value is fetched once, as another hart may be changing the buffer.
    pub(super) fn write_attributes(
        &mut self,
        memory: &impl Memory,
        buffer: &Buffer,
        caller: usize,
        harts: usize,
    ) -> SbiResult<()> {
        let mut draft = *self;
        for (attribute, address) in buffer.slots() {
            draft.set_attribute(attribute, memory.read(address), caller, harts)?;
        }
        *self = draft;
        Ok(())
    }

    fn attribute(&self, attribute: Attribute) -> u64 {
        match attribute {
            Attribute::Status => {
                let pending = self.origin().map_or(0, |_| status::PENDING);
                self.state as u64 | pending | status::INJECTABLE
            }
            Attribute::Priority => self.priority.into(),
            Attribute::Config => u64::from(self.one_shot) * config::ONE_SHOT,
            Attribute::PreferredHart => self.hart as u64,
            Attribute::EntryPc => self.entry_pc,
            Attribute::EntryArg => self.entry_arg,
            Attribute::InterruptedSepc => self.interrupted.sepc,
            Attribute::InterruptedFlags => self.interrupted.flags,
            Attribute::InterruptedA6 => self.interrupted.a6,
            Attribute::InterruptedA7 => self.interrupted.a7,
        }
    }

    fn set_attribute(
        &mut self,
        attribute: Attribute,
        value: u64,
        caller: usize,
        harts: usize,
    ) -> SbiResult<()> {
        let not_enabled = require(self.state < State::Enabled, Error::InvalidState);
        let in_handler = require(self.state == State::Running, Error::InvalidState).and(require(
            self.running_on() == Some(caller),
            Error::InvalidParam,
        ));
        match attribute {
            Attribute::Status | Attribute::EntryPc | Attribute::EntryArg => {
                return Err(Error::Denied);
            }
            Attribute::Priority => {
                not_enabled?;
                self.priority = value.try_into().map_err(|_| Error::InvalidParam)?;
            }
            Attribute::Config => {
                not_enabled?;
                require(value & !config::ONE_SHOT == 0, Error::InvalidParam)?;
                self.one_shot = value != 0;
            }
            Attribute::PreferredHart => {
                not_enabled?;
                require(self.id.is_global(), Error::Denied)?;
                self.hart = super::calls::hart_id(value, harts)?;
            }
            Attribute::InterruptedFlags => {
                // The one attribute whose value is judged before the state, as in OpenSBI.
                require(value & !flags::ALL == 0, Error::InvalidParam)?;
                self.interrupted.flags = in_handler.and(Ok(value))?;
            }
            Attribute::InterruptedSepc => self.interrupted.sepc = in_handler.and(Ok(value))?,
            Attribute::InterruptedA6 => self.interrupted.a6 = in_handler.and(Ok(value))?,
            Attribute::InterruptedA7 => self.interrupted.a7 = in_handler.and(Ok(value))?,
        }
        Ok(())
    }
}

fn require(condition: bool, error: Error) -> SbiResult<()> {
    if condition { Ok(()) } else { Err(error) }
}
