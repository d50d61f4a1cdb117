//! The commands that act on SSE events: raising an event, and saying truly what became of it.

use std::time::{Duration, Instant};

use serde_json::json;
use vsbi::abi::ras;
use vsbi::abi::sse::EventId;
use vsbi::pmu::COUNTERS;
use vsbi::sse::{Obstacle, Origin, Outcome, Raised};

use super::{Answer, now};
use crate::events::{EventName, MERGED, VmEvent, Watch, describe, on_hart};
use crate::machine::job::{self, Job, parse_timeout, value};
use crate::machine::{Machine, Result};
use crate::qmp::jobs::Audience;
use crate::qmp::schema::{Inject, InjectStatus, Injected, MemoryError, Severity};
use crate::vcpu::Vcpu;

pub fn sse(machine: &mut Machine, arguments: Inject) -> Result<Answer> {
    let (event, hart) = (arguments.event.0, arguments.hart);
    let (wait, counter) = (arguments.wait, arguments.counter);
    machine.shared.check_target(event, hart)?;
    let timeout = parse_timeout(arguments.timeout)?;
    if counter.is_some() && event != EventId::PMU_OVERFLOW {
        return Err(format!("only pmu-overflow can name a counter, not {event}").into());
    }
    if let Some(counter @ COUNTERS..) = counter {
        let last = COUNTERS - 1;
        return Err(format!("there is no counter {counter}: they are 0 to {last}").into());
    }
    let watch = wait.then(|| machine.shared.observers.watch());
    // Only a hart's own thread knows whether it has stopped. A waiter needs that only on timeout.
    let raised = if event.is_global() || wait && counter.is_none() {
        if !wait {
            machine.sync_hsm();
        }
        machine.shared.sse.raise(event, hart, Origin::Host)
    } else {
        machine.shared.on_vcpu(hart, move |vcpu: &mut Vcpu| {
            counter
                .map(|counter| vcpu.pmu.force_overflow(counter))
                .transpose()?;
            vcpu.shared.sse.raise(event, vcpu.index, Origin::Host)
        })
    };
    let raised = raised?;
    if let Some(watch) = watch {
        let wait = Wait {
            raised,
            timeout,
            since: Instant::now(),
            _watch: watch,
        };
        return Ok(Answer::Later(Box::new(wait), Audience::Nobody));
    }
    let why = machine.explain(raised.obstacle);
    let status = why
        .as_ref()
        .map_or(InjectStatus::Ready, |_| InjectStatus::Pending);
    let (reason, desc) = why.map(|(word, text)| (word.into(), text)).unzip();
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
pub fn nmi(machine: &mut Machine) -> Result<()> {
    let event = machine.config.nmi_event;
    machine.shared.check_target(event, 0)?;
    machine.sync_hsm();
    let sse = &machine.shared.sse;
    let harts = if event.is_global() {
        1
    } else {
        machine.hart_count()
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
        let reasons = Vec::from_iter(reasons).join("; ");
        return Err(format!("no hart can take {event} ({reasons})").into());
    }
    for hart in (0..harts).filter(|&hart| obstacles[hart] != Some(Obstacle::HartStopped)) {
        sse.raise(event, hart, Origin::Host)?;
    }
    Ok(())
}

/// Writes a report, and raises the event that announces it.
pub fn memory_error(machine: &mut Machine, arguments: MemoryError) -> Result<Answer> {
    let (address, local) = (arguments.address, arguments.hart.is_some());
    let severity = match arguments.severity {
        Severity::Corrected => ras::Severity::Corrected,
        Severity::Recoverable => ras::Severity::Recoverable,
        Severity::Fatal => ras::Severity::Fatal,
    };
    let error = ras::MemoryError { address, severity };
    let inject = Inject {
        event: EventName(error.event(local)),
        hart: arguments.hart.unwrap_or(0),
        wait: arguments.wait,
        timeout: arguments.timeout,
        counter: None,
    };
    // A report that no event announced would block its source for good.
    machine.shared.check_target(inject.event.0, inject.hart)?;
    parse_timeout(inject.timeout)?;
    crate::arch::ras::report(&machine.shared.ram.memory, error, local)?;
    sse(machine, inject)
}

pub fn take_over(machine: &mut Machine) -> Result<Answer> {
    if !machine.shared.offers_sse {
        return Err("this VM was started with --disable-ext sse".into());
    }
    machine.sync_hsm();
    now(json!({"abandoned": machine.shared.sse.take_over()}))
}

/// Waits for the handler of one occurrence to complete.
struct Wait {
    raised: Raised,
    since: Instant,
    timeout: Duration,
    _watch: Watch,
}

impl Wait {
    fn failure(&self, what: String) -> job::Outcome {
        let ticket = self.raised.ticket;
        let place = on_hart(ticket.hart);
        let merged = if self.raised.merged { MERGED } else { "" };
        Some(Err(format!("{}{place}{merged} {what}", ticket.event).into()))
    }
}

impl Job for Wait {
    fn deadline(&self) -> Option<Instant> {
        Some(self.since + self.timeout)
    }

    fn on_deadline(&mut self, machine: &mut Machine) -> job::Outcome {
        let (ticket, timeout) = (self.raised.ticket, self.timeout);
        let why = machine.why_unfinished(ticket)?;
        self.failure(format!("did not complete in {timeout:?}: {why}"))
    }

    fn on_event(&mut self, _: &mut Machine, event: &VmEvent) -> job::Outcome {
        let Raised { ticket, merged, .. } = self.raised;
        match *event {
            VmEvent::Ended(ended, outcome) if ended == ticket => match outcome {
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
