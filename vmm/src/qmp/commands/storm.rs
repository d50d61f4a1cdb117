//! `inject-storm`: many raises of one event, and an account of them all.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use vsbi::abi::sse::EventId;
use vsbi::sse::{Notice, Obstacle, Origin, Outcome, Progress, Ticket};

use crate::events::{Stopwatch, VmEvent};
use crate::machine::job::{self, Job, JobProgress, parse_timeout, period, value};
use crate::machine::{Machine, Result, RunState};
use crate::qmp::schema::{self, Percentiles, StormReport};

const MAX_RATE: f64 = 1_000_000.0;
/// How soon a storm that waits out a pause or a sweep looks again.
const RECHECK: Duration = Duration::from_millis(20);

pub fn start(machine: &mut Machine, arguments: schema::Storm) -> Result<Box<dyn Job>> {
    let (event, hart, count) = (arguments.event, arguments.hart, arguments.count);
    let period = arguments.rate.map(|rate| period(rate, MAX_RATE));
    machine.shared.check_target(event.0, hart)?;
    if count == 0 {
        return Err("the count must be at least 1".into());
    }
    // Two significant digits, in a few pages of memory however long the storm is.
    let histogram = || Histogram::new(2);
    let now = Instant::now();
    machine.sync_hsm();
    Ok(Box::new(Storm {
        event: event.0,
        hart,
        count,
        period: period.transpose()?,
        timeout: parse_timeout(arguments.timeout)?,
        began: now,
        next: now,
        last_step: now,
        open: Vec::new(),
        report: StormReport::default(),
        entry: histogram()?,
        completion: histogram()?,
        cancelled: false,
        stopwatch: machine.shared.observers.stopwatch(),
    }))
}

struct Storm {
    event: EventId,
    hart: usize,
    count: u64,
    /// Without one, each raise waits for the last one's handler.
    period: Option<Duration>,
    timeout: Duration,
    began: Instant,
    next: Instant,
    /// The last raise, completion or resumption of the VM, from which the timeout runs.
    last_step: Instant,
    /// The occurrences that have not ended: one running and one pending at most.
    open: Vec<Occurrence>,
    report: StormReport,
    entry: Histogram<u64>,
    completion: Histogram<u64>,
    cancelled: bool,
    stopwatch: Stopwatch,
}

struct Occurrence {
    ticket: Ticket,
    /// `None` if somebody else raised it, and we only merged into it.
    raised: Option<Instant>,
    entered: bool,
}

impl Occurrence {
    fn awaits_entry(&self) -> bool {
        self.raised.is_some() && !self.entered
    }
}

impl Storm {
    /// When the next raise is due, unless we are waiting for a handler.
    fn next_raise(&self) -> Option<Instant> {
        let free = self.period.is_some() || self.open.is_empty();
        (free && self.report.raised < self.count).then_some(self.next)
    }

    fn raise(&mut self, machine: &Machine) -> Result<()> {
        let now = Instant::now();
        let raised = machine
            .shared
            .sse
            .raise(self.event, self.hart, Origin::Host)?;
        self.report.raised += 1;
        self.report.merged += u64::from(raised.merged);
        self.report.seconds = (now - self.began).as_secs_f64();
        if !self.open.iter().any(|open| open.ticket == raised.ticket) {
            self.open.push(Occurrence {
                ticket: raised.ticket,
                raised: (!raised.merged).then_some(now),
                entered: false,
            });
        }
        // Making up for a long delay in a burst would merge raises by no fault of the guest.
        self.next = now.max(self.next + self.period.unwrap_or_default());
        self.last_step = now;
        Ok(())
    }

    fn account(&mut self) {
        for (notice, at) in self.stopwatch.read() {
            let (Notice::Entered { ticket, .. } | Notice::Ended { ticket, .. }) = notice;
            let Some(index) = self.open.iter().position(|open| open.ticket == ticket) else {
                continue;
            };
            let open = &mut self.open[index];
            let latency = open
                .raised
                .and_then(|raised| (at - raised).as_nanos().try_into().ok());
            let histogram = match notice {
                Notice::Entered { .. } => {
                    (!std::mem::replace(&mut open.entered, true)).then_some(&mut self.entry)
                }
                Notice::Ended { outcome, .. } => {
                    self.close(index, at);
                    matches!(outcome, Outcome::Completed(_)).then_some(&mut self.completion)
                }
            };
            if let Some((histogram, latency)) = histogram.zip(latency) {
                // This fails only for a latency of centuries.
                let _ = histogram.record(latency);
            }
        }
    }

    fn close(&mut self, index: usize, at: Instant) {
        self.report.dropped += u64::from(self.open.remove(index).awaits_entry());
        self.last_step = self.last_step.max(at);
    }

    fn finish(&mut self) -> job::Outcome {
        self.account();
        (self.report.delivered, self.report.completed) = (self.entry.len(), self.completion.len());
        self.report.pending = self.open.iter().filter(|open| open.awaits_entry()).count() as u64;
        self.report.entry_ns = percentiles(&self.entry);
        self.report.completion_ns = percentiles(&self.completion);
        Some(value(&self.report))
    }

    /// Whether the guest could go on with an occurrence if it were not paused. A storm that has
    /// yet to find a handler in a guest that has booted is not worth the wait.
    fn waits_out_a_pause(&self, machine: &Machine) -> bool {
        let is_in_vain = |ticket| {
            let progress = machine.shared.sse.progress(ticket);
            self.entry.is_empty()
                && machine.status().state == RunState::Paused
                && matches!(progress, Progress::Pending(Some(Obstacle::Unregistered)))
        };
        let oldest = self.open.first().map(|open| open.ticket);
        machine.status().is_paused() && oldest.is_some_and(|ticket| !is_in_vain(ticket))
    }

    fn step(&mut self, machine: &mut Machine) -> job::Outcome {
        self.account();
        if self.cancelled || self.report.raised == self.count && self.open.is_empty() {
            return self.finish();
        }
        let now = Instant::now();
        self.last_step = self.last_step.max(machine.status().resumed_at);
        match (self.next_raise(), self.open.first()) {
            _ if self.waits_out_a_pause(machine) => {
                (self.next, self.last_step) = (self.next.max(now + RECHECK), now + RECHECK);
            }
            (Some(due), _) if due <= now => {
                if let Err(error) = self.raise(machine) {
                    return Some(Err(error));
                }
            }
            (None, Some(oldest)) if self.last_step + self.timeout <= now => {
                let ticket = oldest.ticket;
                match machine.why_unfinished(ticket) {
                    // A sweep hangs the guest on purpose, and then rolls it back.
                    Some(_) if machine.has_checkpoint => self.last_step = now + RECHECK,
                    Some(why) => {
                        self.report.stuck = Some(why);
                        return self.finish();
                    }
                    // It has ended just now, or else a roll-back has undone it without a notice.
                    None => {
                        self.account();
                        if self.open.first().is_some_and(|open| open.ticket == ticket) {
                            self.close(0, now);
                        }
                    }
                }
            }
            _ => {}
        }
        None
    }
}

impl Job for Storm {
    fn deadline(&self) -> Option<Instant> {
        let timeout = self.timeout * u32::from(!self.open.is_empty());
        Some(self.next_raise().unwrap_or(self.last_step + timeout))
    }

    fn on_deadline(&mut self, machine: &mut Machine) -> job::Outcome {
        self.step(machine)
    }

    fn on_event(&mut self, machine: &mut Machine, event: &VmEvent) -> job::Outcome {
        match event {
            VmEvent::Ended(..) => self.step(machine),
            VmEvent::PowerOff { .. } | VmEvent::Fault(_) | VmEvent::Quit => {
                self.report.stuck = Some("the guest has ended".into());
                self.finish()
            }
            _ => None,
        }
    }

    fn progress(&mut self) -> JobProgress {
        JobProgress::new(self.report.raised, self.count)
    }

    fn cancel(&mut self) {
        self.cancelled = true;
    }
}

fn percentiles(histogram: &Histogram<u64>) -> Option<Percentiles> {
    let [min, p50, p90, p99, p999, max] =
        [0.0, 0.5, 0.9, 0.99, 0.999, 1.0].map(|q| histogram.value_at_quantile(q));
    (!histogram.is_empty()).then_some(Percentiles {
        min,
        p50,
        p90,
        p99,
        p999,
        max,
    })
}
