//! What counts for the PMU alias: the host's perf events where they can interrupt us, and otherwise
//! a clock that stands in for cycles. Either sends the hart's thread an alarm signal.

mod kvm;
mod perf;
mod timer;

use std::io;
use std::sync::OnceLock;

pub use self::kvm::KvmPmu;
pub use self::perf::probe_perf;
use vsbi::abi::pmu::event::CYCLES;
use vsbi::abi::{Error, SbiResult};
use vsbi::pmu::{COUNTERS, Selector, Source};

/// One counter of either source. The methods are those of [`Source`].
trait Counter {
    fn start(&mut self, alarm: u64) -> io::Result<()>;
    fn elapsed(&mut self) -> u64;
    fn stop(&mut self) -> u64;
    fn silence(&mut self) {}
    /// An alarm has come, from this counter or another.
    fn note_alarm(&mut self) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OverflowSource {
    Perf,
    Timer,
}

static CHOSEN: OnceLock<OverflowSource> = OnceLock::new();

impl OverflowSource {
    /// The choice, if the guest has asked for a counter.
    pub fn chosen() -> Option<Self> {
        CHOSEN.get().copied()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Perf => "perf",
            Self::Timer => "timer",
        }
    }

    fn choose() -> Self {
        *CHOSEN.get_or_init(|| match probe_perf() {
            Ok(()) => Self::Perf,
            Err(why) => {
                crate::sys::log::warn(format_args!(
                    "guest cycles are a timer's estimate (one per nanosecond, idle time included) \
                     and other hardware events are not supported, because {why}"
                ));
                Self::Timer
            }
        })
    }
}

/// One hart's counters. They belong to the thread that opens them.
#[derive(Default)]
pub struct Counters([Option<Box<dyn Counter>>; COUNTERS]);

impl Counters {
    pub fn note_alarm(&mut self) {
        (self.0.iter_mut().flatten()).for_each(|counter| counter.note_alarm());
    }
}

fn open(selector: Selector) -> SbiResult<Box<dyn Counter>> {
    match OverflowSource::choose() {
        OverflowSource::Perf => Ok(Box::new(
            perf::Event::open(selector).map_err(|_| Error::NotSupported)?,
        )),
        OverflowSource::Timer if u64::from(selector.event) == CYCLES => {
            Ok(Box::new(timer::Timer::new().map_err(|_| Error::Failed)?))
        }
        OverflowSource::Timer => Err(Error::NotSupported),
    }
}

impl Source for Counters {
    fn supports(&mut self, selector: Selector) -> bool {
        open(selector).is_ok()
    }

    fn open(&mut self, counter: usize, selector: Selector) -> SbiResult<()> {
        self.0[counter] = Some(open(selector)?);
        Ok(())
    }

    fn close(&mut self, counter: usize) {
        self.0[counter] = None;
    }

    fn start(&mut self, counter: usize, alarm: u64) -> SbiResult<()> {
        let counter = self.0[counter].as_mut().ok_or(Error::InvalidParam)?;
        // Days away is as good as never, and an early alarm is harmless. Larger periods overflow
        // the arithmetic of timers and of QEMU's emulated counters.
        counter.start(alarm.min(1 << 50)).map_err(|_| Error::Failed)
    }

    fn elapsed(&mut self, counter: usize) -> u64 {
        self.0[counter].as_mut().map_or(0, |it| it.elapsed())
    }

    fn stop(&mut self, counter: usize) -> u64 {
        self.0[counter].as_mut().map_or(0, |counter| counter.stop())
    }

    fn silence(&mut self, counter: usize) {
        if let Some(counter) = &mut self.0[counter] {
            counter.silence();
        }
    }
}
