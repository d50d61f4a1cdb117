//! The goldfish real-time clock, which gives the guest the host's date.
//!
//! Debian's riscv64 kernel has this driver built in, and none for vm-superio's PL031.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use vmm_sys_util::timerfd::TimerFd;
use vsbi::abi::low_word;

use super::bus::BusDevice;
use super::interrupt::Interrupt;
use crate::sys::sync::lock;

const TIME_LOW: u64 = 0x00;
const TIME_HIGH: u64 = 0x04;
const ALARM_LOW: u64 = 0x08;
const ALARM_HIGH: u64 = 0x0c;
const IRQ_ENABLED: u64 = 0x10;
const CLEAR_ALARM: u64 = 0x14;
const ALARM_STATUS: u64 = 0x18;
const CLEAR_INTERRUPT: u64 = 0x1c;

/// The state of the clock. Times are nanoseconds since 1970.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The guest's time less the host's. Like a battery-backed clock, it outlives a reset.
    offset: u64,
    /// The upper half of the time: latched by a read of the lower, or awaiting its write.
    time_high: u32,
    alarm_high: u32,
    alarm_low: u32,
    armed: bool,
    irq_enabled: bool,
    rang: bool,
}

pub struct Rtc {
    pub state: State,
    timer: TimerFd,
    line: Interrupt,
    paused: bool,
}

fn host_time() -> u64 {
    let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_nanos().try_into().unwrap_or(u64::MAX)
}

fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

impl BusDevice for Mutex<Rtc> {
    fn read(&self, offset: u64, _: usize) -> u64 {
        lock(self).read(offset).into()
    }

    fn write(&self, offset: u64, _: usize, value: u64) {
        lock(self).write(offset, low_word(value));
    }
}

impl Rtc {
    pub fn new(line: Interrupt) -> io::Result<Self> {
        Ok(Self {
            state: State::default(),
            timer: TimerFd::new()?,
            line,
            paused: false,
        })
    }

    /// Becomes readable when [`Rtc::update`] is due.
    pub fn descriptor(&self) -> RawFd {
        self.timer.as_raw_fd()
    }

    fn now(&self) -> u64 {
        host_time().wrapping_add(self.state.offset)
    }

    pub fn read(&mut self, offset: u64) -> u32 {
        match offset {
            TIME_LOW => {
                let low;
                [low, self.state.time_high] = super::halves(self.now());
                low
            }
            TIME_HIGH => self.state.time_high,
            ALARM_LOW => self.state.alarm_low,
            ALARM_HIGH => self.state.alarm_high,
            IRQ_ENABLED => self.state.irq_enabled.into(),
            ALARM_STATUS => self.state.armed.into(),
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u64, value: u32) {
        let state = &mut self.state;
        match offset {
            TIME_LOW => state.offset = join(state.time_high, value).wrapping_sub(host_time()),
            TIME_HIGH => state.time_high = value,
            ALARM_LOW => (state.alarm_low, state.armed) = (value, true),
            ALARM_HIGH => state.alarm_high = value,
            IRQ_ENABLED => state.irq_enabled = value & 1 != 0,
            CLEAR_ALARM => state.armed = false,
            CLEAR_INTERRUPT => state.rang = false,
            _ => {}
        }
        self.update();
    }

    /// Rings the alarm if it is due, and otherwise sets the timer for it.
    pub fn update(&mut self) {
        if self.paused {
            return;
        }
        if self.state.armed {
            let left = join(self.state.alarm_high, self.state.alarm_low).saturating_sub(self.now());
            if left == 0 {
                (self.state.armed, self.state.rang) = (false, true);
            } else {
                // It fails only on a bad descriptor or a malformed time.
                let _ = self.timer.reset(Duration::from_nanos(left), None);
            }
        }
        self.line.set(self.state.rang && self.state.irq_enabled);
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.update();
    }

    pub fn reset(&mut self) {
        self.state = State {
            offset: self.state.offset,
            ..State::default()
        };
        self.line.set(false);
    }
}
