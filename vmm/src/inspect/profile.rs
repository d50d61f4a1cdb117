//! `profile`. It gives raw addresses; the client names them.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::sampler::{self, SampleBuffer};
use super::schema::{Profile, Samples};
use crate::events::VmEvent;
use crate::machine::job::{Job, JobProgress, Json, Outcome, period, value};
use crate::machine::{Machine, Result};
use crate::vcpu::Shared;

/// Much faster, and a hart would do little but take samples.
const MAX_RATE: f64 = 10_000.0;
/// A week, in seconds.
const MAX_DURATION: f64 = 604_800.0;
/// The addresses that we hold at once, over all harts. As JSON they stay within what a client may
/// leave unread.
const ROOM: usize = 128 << 10;

pub fn start(machine: &mut Machine, arguments: Profile) -> Result<Box<dyn Job>> {
    let (duration, pc_only, mut harts) = (arguments.duration, arguments.pc_only, arguments.harts);
    let period = period(arguments.rate, MAX_RATE)?;
    if !(period.as_secs_f64()..=MAX_DURATION).contains(&duration) {
        return Err(format!(
            "the duration must be from one sample's {period:.1?} to a week, not {duration} s"
        )
        .into());
    }
    if harts.is_empty() {
        harts.extend(0..machine.hart_count());
    }
    harts.sort_unstable();
    harts.dedup();
    harts
        .iter()
        .try_for_each(|&hart| machine.shared.check_hart(hart))?;
    if machine
        .shared
        .on_all(|vcpu| vcpu.on_tick.is_some())
        .contains(&true)
    {
        return Err("another client is taking a profile; wait for it to end".into());
    }

    let mut job = Sampling {
        shared: machine.shared.clone(),
        buffers: Vec::new(),
        began: Instant::now(),
        duration: Duration::from_secs_f64(duration),
    };
    for &hart in &harts {
        let buffer = Arc::new(Mutex::new(SampleBuffer::new(hart, ROOM / harts.len())));
        job.buffers.push(buffer.clone());
        machine
            .shared
            .on_vcpu(hart, move |vcpu| {
                sampler::start(vcpu, period, pc_only, buffer)
            })
            .map_err(|error| format!("cannot make a timer for hart {hart}: {error}"))?;
    }
    job.began = Instant::now();
    Ok(Box::new(job))
}

struct Sampling {
    shared: Arc<Shared>,
    buffers: Vec<Arc<Mutex<SampleBuffer>>>,
    began: Instant,
    duration: Duration,
}

impl Sampling {
    fn take(&self) -> Result<Json> {
        value(Samples {
            seconds: self.began.elapsed().as_secs_f64(),
            harts: self
                .buffers
                .iter()
                .map(|buffer| SampleBuffer::take(buffer))
                .collect(),
        })
    }
}

impl Job for Sampling {
    fn deadline(&self) -> Option<Instant> {
        Some(self.began + self.duration)
    }

    fn on_deadline(&mut self, _: &mut Machine) -> Outcome {
        Some(self.take())
    }

    fn on_event(&mut self, _: &mut Machine, event: &VmEvent) -> Outcome {
        let is_last = matches!(
            event,
            VmEvent::PowerOff { .. } | VmEvent::Fault(_) | VmEvent::Quit
        );
        is_last.then(|| self.take())
    }

    fn progress(&mut self) -> JobProgress {
        let times = [self.began.elapsed().min(self.duration), self.duration];
        let [done, total] = times.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        JobProgress {
            done,
            total,
            samples: self.take().ok(),
        }
    }
}

impl Drop for Sampling {
    fn drop(&mut self) {
        self.shared.on_all(|vcpu| vcpu.on_tick = None);
    }
}
