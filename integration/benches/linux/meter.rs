//! Ways to measure a piece of work.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;
use std::time::Instant;

use integration::place;
use perf_event_open_sys::{bindings as perf, perf_event_open};

#[derive(Clone, Copy, PartialEq)]
pub enum Meter {
    /// Elapsed time, which in counted mode is every instruction, the guest's included.
    Time,
    /// Instructions outside the guest: the VMM's own, and all that it causes in the host's kernel.
    Host,
    /// Instructions in the host's user mode.
    User,
    /// How often the host changes threads.
    Switches,
}

impl Meter {
    /// The emulator's counters are true only in counted mode.
    pub fn all() -> &'static [Self] {
        if place::counted() {
            &[Self::Host, Self::User, Self::Switches, Self::Time]
        } else {
            &[Self::Time]
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Time => "elapsed, guest included",
            Self::Host => "the VMM and its work in the host's kernel",
            Self::User => "the VMM's own code",
            Self::Switches => "the host's thread switches",
        }
    }

    /// The cost of one piece of work: the difference between a long run and a short one.
    pub fn each(self, count: u64, mut run: impl FnMut(u64)) -> f64 {
        let [_warm_up, short, long] = [2, 2, 2 + count].map(|count| self.measure(|| run(count)));
        (long - short) / count as f64
    }

    fn measure(self, work: impl FnOnce()) -> f64 {
        if self == Self::Time {
            let start = Instant::now();
            work();
            return start.elapsed().as_secs_f64() * 1e9;
        }
        let (type_, config) = match self {
            Self::Switches => (
                perf::PERF_TYPE_SOFTWARE,
                perf::PERF_COUNT_SW_CONTEXT_SWITCHES,
            ),
            _ => (perf::PERF_TYPE_HARDWARE, perf::PERF_COUNT_HW_INSTRUCTIONS),
        };
        let mut attr = perf::perf_event_attr {
            type_,
            size: size_of::<perf::perf_event_attr>().try_into().unwrap(),
            config: config.into(),
            ..Default::default()
        };
        attr.set_exclude_guest(1);
        attr.set_exclude_kernel((self == Self::User).into());
        // A counter of the host's only CPU, unlike one of a process, adds nothing to a thread switch.
        // SAFETY: `attr` is live and no smaller than it says.
        let fd = unsafe { perf_event_open(&raw mut attr, -1, 0, -1, 0) };
        assert!(fd >= 0, "perf_event_open: {}", io::Error::last_os_error());
        // SAFETY: the descriptor is new.
        let mut counter = unsafe { File::from_raw_fd(fd) };
        let mut read = || {
            let mut count = [0; 8];
            counter.read_exact(&mut count).unwrap();
            u64::from_ne_bytes(count)
        };
        let before = read();
        work();
        (read() - before) as f64
    }
}
