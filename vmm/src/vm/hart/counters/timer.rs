//! Cycles estimated by the monotonic clock, one per nanosecond. A CPU-time clock would leave out
//! idle time, but its timers fire only at the host's tick.

use std::io;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use super::Counter;
use crate::vm::hart::signals::{ALARM, ThreadId};

pub(super) struct Timer {
    id: libc::timer_t,
    started: Instant,
    alarm: u64,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = ALARM;
        event.sigev_notify_thread_id = ThreadId::current().tid;
        let mut id = null_mut();
        // SAFETY: both pointers are to live values of the right types.
        if unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut id) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            id,
            started: Instant::now(),
            alarm: 0,
        })
    }

    /// Rings once after `nanoseconds`, or never if that is 0.
    fn set(&self, nanoseconds: u64) -> io::Result<()> {
        let delay = Duration::from_nanos(nanoseconds);
        let setting = libc::itimerspec {
            it_interval: libc::timespec {
                tv_sec: 0,
                tv_nsec: 0,
            },
            it_value: libc::timespec {
                tv_sec: delay.as_secs().cast_signed(),
                tv_nsec: delay.subsec_nanos().into(),
            },
        };
        // SAFETY: the timer is ours, `setting` is live, and no old setting is asked for.
        if unsafe { libc::timer_settime(self.id, 0, &raw const setting, null_mut()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }
}

impl Counter for Timer {
    fn start(&mut self, alarm: u64) -> io::Result<()> {
        // The clock is read first, so that the alarm cannot come before the count has reached it.
        (self.started, self.alarm) = (Instant::now(), alarm);
        self.set(alarm)
    }

    fn elapsed(&mut self) -> u64 {
        self.started
            .elapsed()
            .as_nanos()
            .try_into()
            .unwrap_or(u64::MAX)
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

impl Drop for Timer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.id) };
    }
}
