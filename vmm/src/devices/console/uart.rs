//! The 16550: vm-superio's registers, with a level-triggered line and flow control.

use std::convert::Infallible;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

use super::input::Input;
use crate::devices::Mismatch;
use crate::devices::bus::BusDevice;
use crate::devices::interrupt::Interrupt;
use crate::sys::output::Output;
use crate::sys::sync::lock;

const DATA: u8 = 0;
const MCR: u8 = 4;
const LSR: u8 = 5;
const IER_RECEIVED: u8 = 1;
const MCR_RTS: u8 = 1 << 1;
const MCR_LOOP: u8 = 1 << 4;
const LSR_READY: u8 = 1;
/// This many reads of the line status in a row mean that the guest is waiting for input.
const POLLING: u8 = 4;

/// The line's level is read from the registers instead.
struct NoTrigger;

impl Trigger for NoTrigger {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        Ok(())
    }
}

pub struct Uart {
    serial: Serial<NoTrigger, NoEvents, Output>,
    line: Interrupt,
    /// Reads of the line status since the last access to anything but it and the data.
    polls: u8,
    /// Whether the guest has ever raised RTS, so that lowering it means "wait".
    uses_rts: bool,
    /// Whether the receiver's first byte is input. Any other is the guest's own, looped back.
    holds_input: bool,
    paused: bool,
    pub input: Input,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    #[serde(with = "Registers")]
    registers: SerialState,
    uses_rts: bool,
}

impl BusDevice for Mutex<Uart> {
    fn read(&self, offset: u64, _: usize) -> u64 {
        lock(self).read(offset.to_le_bytes()[0]).into()
    }

    fn write(&self, offset: u64, _: usize, value: u64) {
        lock(self).write(offset.to_le_bytes()[0], value.to_le_bytes()[0]);
    }
}

impl Uart {
    pub fn new(output: Output, input: Input, line: Interrupt) -> Self {
        let serial = Serial::new(NoTrigger, output);
        Self {
            serial,
            line,
            polls: 0,
            uses_rts: false,
            holds_input: false,
            paused: false,
            input,
        }
    }

    pub fn read(&mut self, register: u8) -> u8 {
        match register {
            LSR => self.polls = self.polls.saturating_add(1),
            DATA => {}
            _ => self.polls = 0,
        }
        let value = self.serial.read(register);
        self.update();
        value
    }

    pub fn write(&mut self, register: u8, value: u8) {
        self.polls = 0;
        self.uses_rts |= register == MCR && value & (MCR_RTS | MCR_LOOP) == MCR_RTS;
        // Neither the output nor the trigger can fail.
        let _ = self.serial.write(register, value);
        self.update();
    }

    /// Offers the guest its next byte, and drives the line.
    ///
    /// Drivers empty the receiver as they start, so input waits until the guest shows that it
    /// wants some. It goes in one byte at a time, because vm-superio withdraws the interrupt
    /// at the first read, however many bytes remain.
    pub fn update(&mut self) {
        if self.paused {
            return;
        }
        let mut state = self.serial.state();
        self.holds_input &= !state.in_buffer.is_empty();
        let wanted = state.interrupt_enable & IER_RECEIVED != 0 || self.polls >= POLLING;
        let held = self.uses_rts && state.modem_control & MCR_RTS == 0;
        let busy = state.line_status & LSR_READY != 0 || state.modem_control & MCR_LOOP != 0;
        if wanted
            && !held
            && !busy
            && let Some(byte) = self.input.pop()
        {
            // The receiver is empty, so this cannot fail.
            let _ = self.serial.enqueue_raw_bytes(&[byte]);
            (state, self.holds_input) = (self.serial.state(), true);
        }
        // The two causes have each other's places in the two registers.
        let (causes, enabled) = (state.interrupt_identification, state.interrupt_enable);
        self.line.set((causes >> 2 & 1 | causes & 2) & enabled != 0);
    }

    /// Takes input for the SBI debug console, which shares it with the 16550.
    pub fn take(&mut self) -> Option<u8> {
        if self.serial.read(LSR) & LSR_READY != 0 {
            Some(self.read(DATA))
        } else {
            self.input.pop()
        }
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.update();
    }

    pub fn reset(&mut self) {
        if std::mem::take(&mut self.holds_input)
            && let Some(&byte) = self.serial.state().in_buffer.first()
        {
            self.input.backlog.push_front(byte);
        }
        self.serial = Serial::new(NoTrigger, self.serial.writer().clone());
        (self.polls, self.uses_rts) = (0, false);
        self.line.set(false);
    }

    pub fn save(&self) -> State {
        State {
            registers: self.serial.state(),
            uses_rts: self.uses_rts,
        }
    }

    pub fn restore(&mut self, state: &State) -> Result<(), Mismatch> {
        let output = self.serial.writer().clone();
        self.serial =
            Serial::from_state(&state.registers, NoTrigger, NoEvents, output).map_err(|_| {
                let saved = format_args!("{} bytes", state.registers.in_buffer.len());
                Mismatch::new("the 16550", "input", saved, "at most 64")
            })?;
        (self.uses_rts, self.holds_input) = (state.uses_rts, !state.registers.in_buffer.is_empty());
        self.update();
        Ok(())
    }
}
