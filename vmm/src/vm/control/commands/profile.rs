//! `profile` and `query-stacks`. They give raw addresses; the client names them.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Answer, Result, now, value};
use crate::qmp::Error;
use crate::qmp::tools::{Profile, Samples};
use crate::vm::control::Control;
use crate::vm::control::jobs::{Job, Outcome};
use crate::vm::control::meter::{self, Meter};
use crate::vm::hart::{Hart, Tally};
use crate::vm::reports::Report;
use crate::vm::shared::Shared;

/// Much faster, and a hart would do little but take samples.
const MAX_RATE: f64 = 10_000.0;
/// A week, in seconds.
const MAX_DURATION: f64 = 604_800.0;
/// The addresses that we hold at once, over all harts. As JSON they stay within what a client may
/// leave unread.
const ROOM: usize = 128 << 10;

pub fn stacks(control: &mut Control) -> Result {
    let stacks = control.machine.shared.on_all(Hart::stack).into_iter();
    now(stacks
        .map(|stack| stack.map_err(Error::new))
        .collect::<Result<Vec<_>>>()?)
}

pub fn start(control: &mut Control, arguments: Profile) -> Result {
    let Profile {
        rate,
        duration,
        mut harts,
        pc_only,
        job_id,
    } = arguments;
    let period = meter::period(rate, MAX_RATE)?;
    if !(period.as_secs_f64()..=MAX_DURATION).contains(&duration) {
        return Err(Error::new(format!(
            "the duration must be from one sample's {period:.1?} to a week, not {duration} s"
        )));
    }
    let meter = Meter::new(control, job_id)?;
    let machine = &control.machine;
    if harts.is_empty() {
        harts.extend(0..machine.hart_count());
    }
    harts.sort_unstable();
    harts.dedup();
    harts
        .iter()
        .try_for_each(|&hart| control.check_hart(hart))?;
    if machine.shared.on_all(Hart::is_sampled).contains(&true) {
        return Err(Error::new(
            "another client is taking a profile; wait for it to end",
        ));
    }

    let mut job = Sampling {
        shared: machine.shared.clone(),
        tallies: Vec::new(),
        began: Instant::now(),
        duration: Duration::from_secs_f64(duration),
        meter,
    };
    for &hart in &harts {
        let tally = Arc::new(Mutex::new(Tally::new(hart, ROOM / harts.len())));
        job.tallies.push(tally.clone());
        machine
            .shared
            .on_hart(hart, move |hart| {
                hart.start_sampling(period, pc_only, tally)
            })
            .map_err(|error| Error::new(format!("cannot make a timer for hart {hart}: {error}")))?;
    }
    job.began = Instant::now();
    Ok(Answer::Later(Box::new(job)))
}

struct Sampling {
    shared: Arc<Shared>,
    tallies: Vec<Arc<Mutex<Tally>>>,
    began: Instant,
    duration: Duration,
    meter: Meter,
}

fn take(tallies: &[Arc<Mutex<Tally>>], began: Instant) -> Samples {
    Samples {
        seconds: began.elapsed().as_secs_f64(),
        harts: tallies.iter().map(|tally| Tally::take(tally)).collect(),
    }
}

impl Job for Sampling {
    fn deadline(&self) -> Option<Instant> {
        self.meter.deadline(self.began + self.duration)
    }

    fn on_deadline(&mut self, _: &mut Control) -> Outcome {
        let (elapsed, samples) = (self.began.elapsed(), || take(&self.tallies, self.began));
        if self.meter.cancelled || elapsed >= self.duration {
            return Some(value(samples()));
        }
        let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        self.meter
            .show(milliseconds(elapsed), milliseconds(self.duration), || {
                Some(samples())
            });
        None
    }

    fn on_report(&mut self, _: &mut Control, report: &Report) -> Outcome {
        let last = matches!(
            report,
            Report::PowerOff { .. } | Report::Fault(_) | Report::Quit
        );
        last.then(|| value(take(&self.tallies, self.began)))
    }

    fn meter(&mut self) -> Option<&mut Meter> {
        Some(&mut self.meter)
    }
}

impl Drop for Sampling {
    fn drop(&mut self) {
        for link in self.shared.links() {
            drop(link.post(Hart::stop_sampling));
        }
    }
}
