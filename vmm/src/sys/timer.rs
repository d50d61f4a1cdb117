//! A timer on the monotonic clock that signals the thread which made it.

use std::io;
use std::ptr::null_mut;
use std::time::Duration;

use super::check;
use super::signals::{Signal, ThreadId};

pub struct SignalTimer(libc::timer_t);

impl SignalTimer {
    pub fn new(signal: Signal) -> io::Result<Self> {
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = signal as libc::c_int;
        event.sigev_notify_thread_id = ThreadId::current().tid;
        let mut id = null_mut();
        // SAFETY: both pointers are to live values of the right types.
        check(unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut id) })?;
        Ok(Self(id))
    }

    /// Rings after `delay`, and then every `interval`. Zero means never.
    pub fn set(&self, delay: Duration, interval: Duration) -> io::Result<()> {
        let time = |time: Duration| libc::timespec {
            tv_sec: time.as_secs().cast_signed(),
            tv_nsec: time.subsec_nanos().into(),
        };
        let setting = libc::itimerspec {
            it_interval: time(interval),
            it_value: time(delay),
        };
        // SAFETY: the timer is ours, `setting` is live, and no old setting is asked for.
        check(unsafe { libc::timer_settime(self.0, 0, &raw const setting, null_mut()) })
    }
}

impl Drop for SignalTimer {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
