//! The progress and cancellation of a job to which its client has given a `job-id`.

use std::time::{Duration, Instant};

use serde_json::json;

use super::Control;
use super::commands::{Result, now};
use crate::qmp::Error;
use crate::qmp::tools::{JobId, JobProgress, Samples};

const INTERVAL: Duration = Duration::from_millis(250);
const MAX_ID: usize = 256;

pub struct Meter {
    id: Option<String>,
    due: Instant,
    pub cancelled: bool,
    /// What the loop is to pass on to the client.
    pub(super) news: Option<JobProgress>,
}

impl Meter {
    pub fn new(control: &mut Control, id: Option<String>) -> Result<Self> {
        match &id {
            Some(id) if id.len() > MAX_ID => {
                Err(Error::new(format!("a job-id has at most {MAX_ID} bytes")))
            }
            Some(id) if control.meter(id).is_some() => {
                Err(Error::new(format!("the job-id {id:?} is in use")))
            }
            _ => Ok(Self {
                id,
                due: Instant::now() + INTERVAL,
                cancelled: false,
                news: None,
            }),
        }
    }

    /// The job's own deadline, or an earlier one for news or for its cancellation.
    pub fn deadline(&self, own: Instant) -> Option<Instant> {
        Some(self.id.as_ref().map_or(own, |_| own.min(self.due)))
    }

    /// Tells the client, if it is time to.
    pub fn show(&mut self, done: u64, total: u64, samples: impl FnOnce() -> Option<Samples>) {
        if let Some(id) = self.id.as_ref().filter(|_| self.due <= Instant::now()) {
            self.news = Some(JobProgress {
                id: id.clone(),
                done,
                total,
                samples: samples(),
            });
            self.due = Instant::now() + INTERVAL;
        }
    }
}

/// `job-cancel`: the job ends early, and replies with what it has.
pub fn cancel(control: &mut Control, JobId { id }: JobId) -> Result {
    let meter = control
        .meter(&id)
        .ok_or_else(|| Error::new(format!("no running job has the id {id:?}")))?;
    (meter.cancelled, meter.due) = (true, Instant::now());
    now(json!({}))
}

impl Control<'_> {
    fn meter(&mut self, id: &str) -> Option<&mut Meter> {
        let mut meters = self.jobs.iter_mut().filter_map(|(_, job)| job.meter());
        meters.find(|meter| meter.id.as_deref() == Some(id))
    }
}

/// The time between two things that happen at `rate`.
pub fn period(rate: f64, most: f64) -> Result<Duration> {
    if (0.001..=most).contains(&rate) {
        return Ok(Duration::from_secs_f64(1.0 / rate));
    }
    Err(Error::new(format!(
        "the rate must be 0.001 to {most} Hz, not {rate}"
    )))
}
