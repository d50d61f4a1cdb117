//! `inject-sse` and `inject-nmi`: raising an event, and saying truly what became of it.

use std::time::{Duration, Instant};

use vsbi::abi::sse::EventId;
use vsbi::pmu::COUNTERS;
use vsbi::sse::{Obstacle, Origin, Outcome, Progress, Raised, Ticket};

use super::{Answer, Result, now, value};
use crate::qmp::Error;
use crate::qmp::schema::{EventName, Inject, InjectStatus, Injected, MERGED};
use crate::vm::control::Control;
use crate::vm::control::jobs::{self, Job};
use crate::vm::hart::Hart;
use crate::vm::reports::Report;
use crate::vm::shared::Watch;

const DEFAULT_TIMEOUT: f64 = 5.0;
/// A day, in seconds.
const MAX_TIMEOUT: f64 = 86_400.0;

pub fn sse(control: &mut Control, arguments: Inject) -> Result {
    let Inject {
        event: EventName(event),
        hart,
        wait,
        timeout,
        counter,
    } = arguments;
    control.check_target(event, hart)?;
    let timeout = parse_timeout(timeout)?;
    if counter.is_some() && event != EventId::PMU_OVERFLOW {
        return Err(Error::new(format!(
            "only pmu-overflow can name a counter, not {event}"
        )));
    }
    if let Some(counter @ COUNTERS..) = counter {
        return Err(Error::new(format!(
            "there is no counter {counter}: they are 0 to {}",
            COUNTERS - 1
        )));
    }

    let machine = &control.machine;
    let watch = wait.then(|| machine.shared.watch_endings());
    // Only a hart's own thread knows whether it has stopped. A waiter needs that only on timeout.
    let raised = if event.is_global() || wait && counter.is_none() {
        if !wait {
            machine.refresh();
        }
        machine.shared.sse.raise(event, hart, Origin::Host)
    } else {
        machine.shared.on_hart(hart, move |hart: &mut Hart| {
            counter
                .map(|counter| hart.pmu.force_overflow(counter))
                .transpose()?;
            hart.shared.sse.raise(event, hart.index, Origin::Host)
        })
    };
    let raised = raised.map_err(Error::new)?;
    if let Some(watch) = watch {
        return Ok(Answer::Later(Box::new(Wait {
            raised,
            timeout,
            since: Instant::now(),
            _watch: watch,
        })));
    }
    let (reason, desc) = control
        .explain(raised.obstacle)
        .map(|(word, text)| (word.into(), text))
        .unzip();
    let status = if reason.is_some() {
        InjectStatus::Pending
    } else {
        InjectStatus::Ready
    };
    now(Injected {
        event: EventName(event),
        hart: raised.ticket.hart,
        status,
        merged: raised.merged,
        reason,
        desc,
    })
}

/// Raises nothing unless some hart can take it, now or when the handler in its way completes.
pub fn nmi(control: &mut Control) -> Result<()> {
    let event = control.machine.options.nmi_event.0;
    control.check_target(event, 0)?;
    control.machine.refresh();
    let sse = &control.machine.shared.sse;
    let harts = if event.is_global() {
        1
    } else {
        control.machine.hart_count()
    };
    let obstacles: Vec<_> = (0..harts)
        .map(|hart| sse.obstacle(event, hart).ok().flatten())
        .collect();
    if !obstacles
        .iter()
        .any(|obstacle| matches!(obstacle, None | Some(Obstacle::HandlerRunning(_))))
    {
        let reasons = obstacles.iter().flatten().enumerate();
        let reasons =
            reasons.map(|(hart, &obstacle)| format!("hart {hart}: {}", describe(obstacle).1));
        return Err(Error::new(format!(
            "no hart can take {event} ({})",
            Vec::from_iter(reasons).join("; ")
        )));
    }
    for hart in (0..harts).filter(|&hart| obstacles[hart] != Some(Obstacle::HartStopped)) {
        sse.raise(event, hart, Origin::Host).map_err(Error::new)?;
    }
    Ok(())
}

pub fn parse_timeout(seconds: Option<f64>) -> Result<Duration> {
    match seconds.unwrap_or(DEFAULT_TIMEOUT) {
        seconds @ 0.0..=MAX_TIMEOUT => Ok(Duration::from_secs_f64(seconds)),
        seconds => Err(Error::new(format!(
            "the timeout must be 0 to {MAX_TIMEOUT} seconds, not {seconds}"
        ))),
    }
}

impl Control<'_> {
    pub fn check_hart(&self, hart: usize) -> Result<()> {
        self.machine.shared.check_hart(hart).map_err(Error::new)
    }

    pub fn check_target(&self, event: EventId, hart: usize) -> Result<()> {
        (self.machine.shared.check_target(event, hart)).map_err(Error::new)
    }

    /// Why an occurrence has not ended, unless it just has.
    pub fn why_unfinished(&self, ticket: Ticket) -> Option<String> {
        self.machine.refresh();
        Some(match self.machine.shared.sse.progress(ticket) {
            // Its report is on the way.
            Progress::Ended => return None,
            Progress::Running(hart) => {
                let also = self
                    .explain(None)
                    .map(|(_, text)| format!(", and {text}"))
                    .unwrap_or_default();
                format!("handler still running on hart {hart}{also}")
            }
            Progress::Pending(obstacle) => {
                let reason = self
                    .explain(obstacle)
                    .map_or("its hart has not had a host CPU yet".into(), |(_, text)| {
                        text
                    });
                format!("{reason}; it stays pending")
            }
        })
    }

    /// Why a pending event does not run now, if there is a reason: a fixed word, and a clause.
    pub fn explain(&self, obstacle: Option<Obstacle>) -> Option<(&'static str, String)> {
        if obstacle.is_some() {
            obstacle.map(describe)
        } else if self.is_paused() {
            Some(("paused", "the VM is paused".into()))
        } else if self.machine.shared.output_is_full() {
            let why = "the guest waits for its console or trace to be read";
            Some(("output-blocked", why.into()))
        } else if self.machine.shared.devices.drain().is_pending() {
            let why = "the guest waits for a write that a disk has yet to finish";
            Some(("disk-blocked", why.into()))
        } else {
            None
        }
    }
}

pub fn describe(obstacle: Obstacle) -> (&'static str, String) {
    match obstacle {
        Obstacle::HartStopped => (
            "hart-stopped",
            "hart stopped: the guest has to start it".into(),
        ),
        Obstacle::Unregistered => (
            "unregistered",
            "unregistered: the guest has no handler for it".into(),
        ),
        Obstacle::Disabled => (
            "disabled",
            "disabled: the guest has a handler but has not enabled it".into(),
        ),
        Obstacle::Masked => (
            "masked",
            "masked: the guest takes no events on that hart".into(),
        ),
        Obstacle::HandlerRunning(event) => (
            "handler-running",
            format!("handler still running: that of {event}"),
        ),
    }
}

/// Waits for the handler of one occurrence to complete.
struct Wait {
    raised: Raised,
    since: Instant,
    timeout: Duration,
    _watch: Watch,
}

impl Wait {
    fn failure(&self, what: String) -> jobs::Outcome {
        let ticket = self.raised.ticket;
        let place = ticket
            .hart
            .map(|hart| format!(" on hart {hart}"))
            .unwrap_or_default();
        let merged = if self.raised.merged { MERGED } else { "" };
        Some(Err(Error::new(format!(
            "{}{place}{merged} {what}",
            ticket.event
        ))))
    }
}

impl Job for Wait {
    fn deadline(&self) -> Option<Instant> {
        Some(self.since + self.timeout)
    }

    fn on_deadline(&mut self, control: &mut Control) -> jobs::Outcome {
        let (ticket, timeout) = (self.raised.ticket, self.timeout);
        let why = control.why_unfinished(ticket)?;
        self.failure(format!("did not complete in {timeout:?}: {why}"))
    }

    fn on_report(&mut self, _: &mut Control, report: &Report) -> jobs::Outcome {
        let Raised { ticket, merged, .. } = self.raised;
        match *report {
            Report::Ended(ended, outcome) if ended == ticket => match outcome {
                Outcome::Completed(hart) => {
                    let (event, status) = (EventName(ticket.event), InjectStatus::Completed);
                    Some(value(Injected {
                        event,
                        hart: Some(hart),
                        status,
                        merged,
                        reason: None,
                        desc: None,
                    }))
                }
                Outcome::Abandoned(hart) => self.failure(format!(
                    "will never complete: hart stopped or reset in its handler (hart {hart})"
                )),
                Outcome::Dropped => {
                    self.failure("was dropped before it could run, by a reset".into())
                }
            },
            _ => None,
        }
    }
}
