//! What the harts and the main thread share, and how the SSE model reaches them.

use std::ops::DerefMut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use vsbi::abi::sse::EventId;
use vsbi::sse::{Host, Notice, Sse};

use super::bridge::Lease;
use super::debug::Breakpoints;
use super::hart::{Hart, Link, Reply, RollCall};
use super::ram::Ram;
use super::reports::{Report, Reports};
use super::state::lease;
use super::stopwatch::{Stopwatch, Stopwatches};
use super::trace::Trace;
use crate::devices::Devices;
use crate::doorbell::Reason;
use crate::output::Output;
use crate::sync::lock;

pub struct Shared {
    pub sse: Sse<Harts>,
    pub ram: Ram,
    pub devices: Devices,
    pub breakpoints: Breakpoints,
    pub offers_sse: bool,
    pub offers_pmu: bool,
    pub offers_legacy: bool,
    /// Held for the life of the VM, if the bridge was installed at its start.
    pub bridge: Option<Lease>,
}

impl Shared {
    pub fn is_bridged(&self) -> bool {
        self.bridge.is_some()
    }

    pub fn links(&self) -> &[Link] {
        &self.sse.host().links
    }

    pub fn link(&self, hart: usize) -> &Link {
        &self.links()[hart]
    }

    /// Runs `request` on a hart's own thread, and waits for it.
    pub fn on_hart<T: Send + 'static>(
        &self,
        hart: usize,
        request: impl FnOnce(&mut Hart) -> T + Send + 'static,
    ) -> T {
        self.link(hart).post(request).wait()
    }

    /// The same on every hart at once. The results come in hart order.
    pub fn on_all<T: Send + 'static>(
        &self,
        request: impl FnOnce(&mut Hart) -> T + Send + Clone + 'static,
    ) -> Vec<T> {
        let replies: Vec<_> = self
            .links()
            .iter()
            .map(|link| link.post(request.clone()))
            .collect();
        replies.into_iter().map(Reply::wait).collect()
    }

    pub fn roll_call(&self) -> &RollCall {
        &self.sse.host().roll_call
    }

    pub fn reports(&self) -> &Arc<Reports> {
        &self.sse.host().reports
    }

    pub fn trace(&self) -> Option<&Trace> {
        self.sse.host().trace.as_ref()
    }

    pub fn check_hart(&self, hart: usize) -> Result<(), String> {
        match self.links().len() - 1 {
            last if hart <= last => Ok(()),
            last => Err(format!(
                "there is no hart {hart}: this VM has harts 0 to {last}"
            )),
        }
    }

    /// Whether the host can raise `event` on `hart`, and if not, why.
    pub fn check_target(&self, event: EventId, hart: usize) -> Result<(), String> {
        self.check_hart(hart)?;
        Err(match self.sse.obstacle(event, hart) {
            _ if !self.offers_sse => "this VM runs with --disable-ext sse".to_owned(),
            Err(_) => format!(
                "this VM does not offer the event {event}; query-sse lists those that it does"
            ),
            Ok(_) => return Ok(()),
        })
    }

    /// Where the guest can cause bytes to be written, by name.
    pub fn outputs(&self) -> impl Iterator<Item = (&'static str, &Output)> {
        let trace = self.trace().map(|trace| ("trace", &trace.output));
        [("console", self.devices.console())]
            .into_iter()
            .chain(trace)
    }

    /// Whether harts must wait for a slow reader, so that no byte is lost.
    pub fn output_is_full(&self) -> bool {
        self.devices.console().is_full() || self.trace().is_some_and(|trace| trace.output.is_full())
    }

    /// Whether harts must wait: for a reader or the main thread, so that no queue grows on; for a
    /// disk that still reads guest memory after a reset; or until RAM has left its snapshot file.
    pub fn is_backed_up(&self) -> bool {
        self.output_is_full()
            || self.reports().is_full()
            || self.devices.drain().is_pending()
            || lease::is_wanted()
    }

    /// Times every occurrence while there is a [`Watch`].
    pub fn stopwatch(&self) -> Stopwatch {
        self.sse.host().stopwatches.start()
    }

    /// Has the end of every occurrence reported while the guard lives. Take it before raising.
    pub fn watch_endings(self: &Arc<Self>) -> Watch {
        self.sse.host().watchers.fetch_add(1, Ordering::SeqCst);
        Watch(self.clone())
    }
}

pub struct Watch(Arc<Shared>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.sse.host().watchers.fetch_sub(1, Ordering::SeqCst);
    }
}

/// The SSE model's view of the VM.
pub struct Harts {
    links: Box<[Link]>,
    roll_call: RollCall,
    reports: Arc<Reports>,
    trace: Option<Trace>,
    watchers: AtomicUsize,
    stopwatches: Stopwatches,
}

impl Harts {
    pub fn new(count: usize, reports: Arc<Reports>, trace: Option<Trace>) -> Self {
        let links = (0..count).map(|_| Link::default()).collect();
        Self {
            links,
            roll_call: RollCall::new(count),
            reports,
            trace,
            watchers: AtomicUsize::new(0),
            stopwatches: Stopwatches::default(),
        }
    }

    #[inline(never)]
    fn pass_on(&self, notice: Notice) {
        if let Some(trace) = &self.trace {
            trace.notice(notice);
        }
        if self.watchers.load(Ordering::SeqCst) > 0 {
            self.stopwatches.note(notice);
            if let Notice::Ended { ticket, outcome } = notice {
                self.reports.send(Report::Ended(ticket, outcome));
            }
        }
    }
}

impl Host for Harts {
    type Lock<T> = Lock<T>;

    fn kick(&self, hart: usize) {
        self.links[hart].ring(Reason::Event);
    }

    #[inline(always)]
    fn observe(&self, notice: Notice) {
        if self.trace.is_some() || self.watchers.load(Ordering::SeqCst) > 0 {
            self.pass_on(notice);
        }
    }

    fn refresh(&self, caller: usize, other: usize) {
        self.roll_call
            .ask(caller, other, || self.links[other].ring(Reason::RollCall));
    }
}

pub struct Lock<T>(Mutex<T>);

impl<T> vsbi::sse::Lock<T> for Lock<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline(always)]
    fn lock(&self) -> impl DerefMut<Target = T> {
        lock(&self.0)
    }
}
