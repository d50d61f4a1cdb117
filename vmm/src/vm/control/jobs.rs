//! Commands whose reply comes later. The loop goes on serving everyone else meanwhile.

use std::time::{Duration, Instant};

use super::Control;
use super::commands::Json;
use super::meter::Meter;
use crate::qmp;
use crate::vm::reports::Report;

/// A job's reply, once it has one.
pub type Outcome = Option<Result<Json, qmp::Error>>;

pub trait Job {
    /// When [`Job::on_deadline`] is due, if ever.
    fn deadline(&self) -> Option<Instant>;

    fn on_deadline(&mut self, control: &mut Control) -> Outcome;

    /// Hears every report, before the loop acts on it.
    fn on_report(&mut self, control: &mut Control, report: &Report) -> Outcome;

    /// A job that has one can show its progress, and be cancelled.
    fn meter(&mut self) -> Option<&mut Meter> {
        None
    }

    /// Whether the job deals with a guest that crashes, reboots or powers off, so that the VM stays.
    fn survives_the_guest(&self) -> bool {
        false
    }
}

impl Control<'_> {
    pub(super) fn time_to_next_job(&self) -> Option<Duration> {
        let next = self
            .jobs
            .iter()
            .filter_map(|(_, job)| job.deadline())
            .chain(self.gdb.as_ref().and_then(|gdb| gdb.deadline()))
            .min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    pub(super) fn a_job_survives_the_guest(&self) -> bool {
        self.jobs.iter().any(|(_, job)| job.survives_the_guest())
    }

    pub(super) fn tell_jobs(&mut self, report: &Report) {
        self.advance_jobs(|job, control| job.on_report(control, report));
    }

    pub(super) fn wake_due_jobs(&mut self) {
        self.advance_jobs(|job, control| match job.deadline() {
            Some(deadline) if deadline <= Instant::now() => job.on_deadline(control),
            _ => None,
        });
    }

    /// Also ends the jobs whose client has left.
    fn advance_jobs(&mut self, step: impl Fn(&mut dyn Job, &mut Self) -> Outcome) {
        for (caller, mut job) in std::mem::take(&mut self.jobs) {
            let wanted = self
                .server
                .as_ref()
                .is_some_and(|server| server.borrow().is_listening(&caller));
            let outcome = step(job.as_mut(), self);
            let news = job.meter().and_then(|meter| meter.news.take());
            if let Some((server, news)) = self.server.as_ref().zip(news) {
                server
                    .borrow_mut()
                    .tell(&caller, "JOB_PROGRESS", serde_json::json!(news));
            }
            match outcome {
                Some(result) => self.reply(caller, result),
                None if wanted => self.jobs.push((caller, job)),
                None => self.reply(caller, Err(qmp::Error::new("the client has left"))),
            }
        }
    }
}
