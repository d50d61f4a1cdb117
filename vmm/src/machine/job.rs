//! A job: a command whose reply comes later. The main loop goes on serving everyone else meanwhile.

use std::time::{Duration, Instant};

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{Machine, Result};
use crate::events::VmEvent;

const DEFAULT_TIMEOUT: f64 = 5.0;
/// A day, in seconds.
const MAX_TIMEOUT: f64 = 86_400.0;

/// A reply as text. A tree of values would cost several times as much to make and to free.
pub type Json = Box<RawValue>;

/// A job's reply, once it has one.
pub type Outcome = Option<Result<Json>>;

pub fn value(reply: impl Serialize) -> Result<Json> {
    Ok(to_raw_value(&reply)?)
}

#[derive(Debug, Default, Serialize)]
pub struct JobProgress {
    pub done: u64,
    pub total: u64,
    /// A profile's samples since it was last asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<Json>,
}

impl JobProgress {
    pub fn new(done: u64, total: u64) -> Self {
        Self {
            done,
            total,
            samples: None,
        }
    }
}

pub trait Job<M = Machine> {
    /// When [`Job::on_deadline`] is due, if ever.
    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn on_deadline(&mut self, _: &mut M) -> Outcome {
        None
    }

    /// Hears every event, before the machine acts on it.
    fn on_event(&mut self, machine: &mut M, event: &VmEvent) -> Outcome;

    fn progress(&mut self) -> JobProgress {
        JobProgress::default()
    }

    /// Asks the job to end early, with what it has. [`Job::on_deadline`] follows at once.
    fn cancel(&mut self) {}

    /// Whether the job deals with a guest that crashes, reboots or powers off, so that the VM stays.
    fn survives_the_guest(&self) -> bool {
        false
    }

    /// Says that the client has left. A job that has to put the VM in order first returns true,
    /// and is then cancelled. Any other is dropped.
    fn outlives_its_client(&mut self) -> bool {
        false
    }
}

pub fn parse_timeout(seconds: Option<f64>) -> Result<Duration> {
    match seconds.unwrap_or(DEFAULT_TIMEOUT) {
        seconds @ 0.0..=MAX_TIMEOUT => Ok(Duration::from_secs_f64(seconds)),
        seconds => {
            Err(format!("the timeout must be 0 to {MAX_TIMEOUT} seconds, not {seconds}").into())
        }
    }
}

/// The time between two things that happen at `rate`.
pub fn period(rate: f64, most: f64) -> Result<Duration> {
    match (0.001..=most).contains(&rate) {
        true => Ok(Duration::from_secs_f64(1.0 / rate)),
        false => Err(format!("the rate must be 0.001 to {most} Hz, not {rate}").into()),
    }
}
