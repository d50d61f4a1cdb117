//! A host perf event that counts only while this thread runs its guest.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};

use perf_event_open_sys::bindings::{self as perf, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use vsbi::abi::pmu::event::TYPE_SHIFT;
use vsbi::pmu::Selector;

use super::Counter;
use crate::sys::check;
use crate::sys::signals::{F_SETSIG, Signal, signal_this_thread};

/// A period that does not end in practice.
const NEVER: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Disabled,
    Counting,
    /// Stopped for the guest, and still enabled. A counter that is stopped after its overflow is
    /// about to be restarted, and disabling and enabling it would cost a fifth of that sample. If
    /// no start comes, its own next alarm disables it.
    Coasting,
}

pub(super) struct Event {
    file: File,
    state: State,
    period: u64,
    /// The event's count when it was last read, and when it was last started.
    count: u64,
    start: u64,
}

/// Whether this host lets us sample cycles. The error continues "because".
pub fn probe_perf() -> Result<(), String> {
    let cycles = Selector {
        event: 1,
        data: 0,
        user: true,
        supervisor: true,
    };
    Event::open(cycles).map(drop).map_err(|error| match error.raw_os_error() {
        Some(libc::EACCES | libc::EPERM) => {
            "perf events are denied to this user (`sysctl kernel.perf_event_paranoid=2` allows them)".into()
        }
        Some(libc::EOPNOTSUPP | libc::ENOENT | libc::EINVAL) => "this host's counters cannot interrupt (it lacks Sscofpmf)".into(),
        _ => format!("perf events are unavailable: {error}"),
    })
}

/// The perf type and configuration for an SBI event (SBI 3.0, chapter 11, the event tables).
fn translate(selector: Selector) -> Option<(u32, u64)> {
    let code = u64::from(selector.event & 0xffff);
    match (selector.event >> TYPE_SHIFT, code) {
        (0, 1..=10) => Some((perf::PERF_TYPE_HARDWARE, code - 1)),
        (1, ..56) => Some((
            perf::PERF_TYPE_HW_CACHE,
            code >> 3 | (code >> 1 & 3) << 8 | (code & 1) << 16,
        )),
        (2, 0) if selector.data >> 48 == 0 => Some((perf::PERF_TYPE_RAW, selector.data)),
        (3, 0) if selector.data >> 56 == 0 => Some((perf::PERF_TYPE_RAW, selector.data)),
        _ => None,
    }
}

impl Event {
    pub fn open(selector: Selector) -> io::Result<Self> {
        let (type_, config) = translate(selector).ok_or(io::ErrorKind::Unsupported)?;
        let mut attr = perf_event_attr {
            type_,
            config,
            size: perf::PERF_ATTR_SIZE_VER1,
            ..Default::default()
        };
        attr.__bindgen_anon_1.sample_period = NEVER;
        attr.set_disabled(1);
        attr.set_exclude_host(1);
        // To the RISC-V driver "kernel" is the host's, so this changes nothing that is counted, and
        // makes the event one that ordinary users may open.
        attr.set_exclude_kernel(1);
        let mut filtered = attr;
        // With this bit, "kernel" and "user" are the guest's.
        filtered.__bindgen_anon_3.config1 = 1;
        filtered.set_exclude_kernel((!selector.supervisor).into());
        filtered.set_exclude_user((!selector.user).into());
        // The guest's filter is a hint, and may need a permission that we lack.
        let filtered = (!selector.user || !selector.supervisor).then(|| open(filtered).ok());
        let file = filtered.flatten().map_or_else(|| open(attr), Ok)?;

        let fd = file.as_raw_fd();
        signal_this_thread(&file)?;
        // SAFETY: the descriptor is open, and no pointer is passed.
        unsafe {
            check(libc::fcntl(fd, F_SETSIG, Signal::Alarm as i32))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(Self {
            file,
            state: State::Disabled,
            period: NEVER,
            count: 0,
            start: 0,
        })
    }

    /// Returns the events counted since the start.
    fn disable(&mut self) -> u64 {
        self.state = State::Disabled;
        // SAFETY: the call takes no pointer.
        unsafe { ioctls::DISABLE(self.file.as_raw_fd(), 0) };
        self.elapsed()
    }

    fn set_period(&mut self, period: u64) -> io::Result<()> {
        self.period = period;
        let (fd, request) = (self.file.as_raw_fd(), perf::PERIOD.into());
        // SAFETY: the kernel reads one `u64`.
        check(unsafe { libc::ioctl(fd, request, &raw const period) })
    }
}

impl Counter for Event {
    fn start(&mut self, alarm: u64) -> io::Result<()> {
        if self.state == State::Coasting {
            self.elapsed();
        }
        self.start = self.count;
        // Even an unchanged period is set, which discards what was left of the last one.
        self.set_period(alarm)?;
        if self.state == State::Disabled {
            // SAFETY: the call takes no pointer.
            check(unsafe { ioctls::ENABLE(self.file.as_raw_fd(), 0) })?;
        }
        self.state = State::Counting;
        Ok(())
    }

    fn elapsed(&mut self) -> u64 {
        let mut bytes = [0; 8];
        // If the host has evicted the event it cannot be read, and its count stands still.
        if self.file.read_exact(&mut bytes).is_ok() {
            self.count = u64::from_ne_bytes(bytes);
        }
        self.count.wrapping_sub(self.start)
    }

    fn stop(&mut self) -> u64 {
        if self.count.wrapping_sub(self.start) < self.period {
            return self.disable();
        }
        self.state = State::Coasting;
        self.elapsed()
    }

    fn note_alarm(&mut self) {
        if self.state == State::Coasting {
            self.disable();
        }
    }

    fn silence(&mut self) {
        if self.period != NEVER {
            // If this fails the alarms go on, which costs only time.
            let _ = self.set_period(NEVER);
        }
    }
}

fn open(mut attr: perf_event_attr) -> io::Result<File> {
    let flags = perf::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attr` is live and no smaller than it says. The descriptor is new.
    unsafe {
        let fd = perf_event_open(&raw mut attr, 0, -1, -1, flags);
        check(fd).map(|()| File::from_raw_fd(fd))
    }
}
