//! Calling a function on every hart at a steady rate, with the registers of whatever ran there.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use vsbi::abi::sse::EventId;
use vsbi::abi::{Error, SbiResult};

use super::{counter, pace};
use crate::boot::machine;
use crate::hart::{Hart, Topology};
use crate::preempt::IrqGuard;
use crate::sse::Event;
use crate::sync::IrqLock;
use crate::time::{self, Alarm};
use crate::trap::Frame;

/// How samples arrive. It is chosen at the start, so no overflow ever has two ways in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// The timer interrupt, which waits while interrupts are off.
    Timer,
    /// A cycle counter's overflow as an SSE event, which does not.
    Overflow,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Timer => "timer",
            Self::Overflow => "sse",
        })
    }
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub route: Route,
    /// Samples a second on each hart.
    pub rate: u64,
    /// The one hart to sample, or `None` for all.
    pub hart: Option<Hart>,
}

struct Session {
    plan: Plan,
    period: u64,
    action: Box<dyn Fn(&Frame) + Send + Sync>,
    throttled: AtomicU64,
}

/// There is one sampler at a time. This changes only under the [`Topology`] lock.
static SESSION: IrqLock<Option<Arc<Session>>> = IrqLock::new(None);

/// Leaves the most urgent priorities to events that report errors or hangs.
const PRIORITY: u32 = 100;

/// Samples until it is dropped, and follows harts through hotplug.
pub struct Sampler {
    session: Arc<Session>,
    _event: Option<Event>,
}

impl Sampler {
    /// `action` must keep the rules of an SSE handler.
    pub fn start(plan: Plan, action: impl Fn(&Frame) + Send + Sync + 'static) -> SbiResult<Self> {
        let period = machine().timebase.checked_div(plan.rate);
        Self::run(Arc::new(Session {
            plan,
            period: period.ok_or(Error::InvalidParam)?.max(1),
            action: Box::new(action),
            throttled: AtomicU64::new(0),
        }))
    }

    fn run(session: Arc<Session>) -> SbiResult<Self> {
        let mut _event = None;
        if session.plan.route == Route::Overflow {
            let session = session.clone();
            let event = Event::register(EventId::PMU_OVERFLOW, PRIORITY, move |interrupted| {
                session.overflow(interrupted.frame());
            });
            _event.insert(event?).enable()?;
        }

        let topology = Topology::lock();
        if SESSION.lock().is_some() {
            return Err(Error::AlreadyStarted);
        }
        *SESSION.lock() = Some(session.clone());
        let mut result = Ok(());
        topology.on_each(|| result = result.and_then(|()| hart_arrives(&topology)));
        drop(topology);
        let sampler = Self { session, _event };
        result.map(|()| sampler)
    }

    /// How many samples were due and were passed over, to leave the sampled code time to run.
    pub fn throttled(&self) -> u64 {
        self.session.throttled.load(Relaxed)
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        let topology = Topology::lock();
        topology.on_each(|| hart_leaves(&topology));
        SESSION.lock().take();
    }
}

impl Session {
    fn plan_next(&self, entered: u64) -> pace::Next {
        let next = pace::next(self.period, entered);
        self.throttled.fetch_add(next.throttled, Relaxed);
        next
    }

    /// Two SBI calls a sample. The counter is never read: the clock says how late the sample is.
    fn overflow(&self, frame: &Frame) {
        let entered = time::now();
        if counter::stop().is_ok() {
            (self.action)(frame);
            counter::start(self.plan_next(entered).cycles).expect("a stopped counter starts");
        }
    }
}

fn session() -> Option<Arc<Session>> {
    SESSION.lock().clone()
}

pub fn timer_sample(frame: &Frame, irq: &IrqGuard) {
    let entered = time::now();
    if let Some(session) = session() {
        (session.action)(frame);
        time::set(Alarm::Sample, session.plan_next(entered).at, irq);
    }
}

/// Starts sampling on this hart, if a sampler wants it.
pub fn hart_arrives(_: &Topology) -> SbiResult<()> {
    let wanted = |session: &Arc<Session>| session.plan.hart.is_none_or(|one| one == Hart::this());
    let Some(session) = session().filter(wanted) else {
        return Ok(());
    };
    match session.plan.route {
        Route::Timer => time::set(
            Alarm::Sample,
            pace::first(session.period).at,
            &IrqGuard::new(),
        ),
        Route::Overflow => {
            counter::open()?;
            counter::start(pace::first(session.period).cycles)?;
        }
    }
    Ok(())
}

pub fn hart_leaves(_: &Topology) {
    time::set(Alarm::Sample, time::NEVER, &IrqGuard::new());
    counter::close();
}
