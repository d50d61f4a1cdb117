//! Cycles estimated by the monotonic clock, one per nanosecond. A CPU-time clock would leave out
//! idle time, but its timers fire only at the host's tick.

use std::io;
use std::time::{Duration, Instant};

use super::Counter;
use crate::sys::signals::Signal;
use crate::sys::timer::SignalTimer;

pub(super) struct Timer {
    timer: SignalTimer,
    started: Instant,
    alarm: u64,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            timer: SignalTimer::new(Signal::Alarm)?,
            started: Instant::now(),
            alarm: 0,
        })
    }

    /// Rings once after `nanoseconds`, or never if that is 0.
    fn set(&self, nanoseconds: u64) -> io::Result<()> {
        self.timer
            .set(Duration::from_nanos(nanoseconds), Duration::ZERO)
    }
}

impl Counter for Timer {
    fn start(&mut self, alarm: u64) -> io::Result<()> {
        // The clock is read first, so that the alarm cannot come before the count has reached it.
        (self.started, self.alarm) = (Instant::now(), alarm);
        self.set(alarm)
    }

    fn elapsed(&mut self) -> u64 {
        let elapsed = self.started.elapsed();
        elapsed.as_nanos().try_into().unwrap_or(u64::MAX)
    }

    fn stop(&mut self) -> u64 {
        let elapsed = self.elapsed();
        if elapsed < self.alarm {
            // If this fails, one needless alarm follows.
            let _ = self.set(0);
        }
        elapsed
    }
}
