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

    /// Says that the client has left. A job that has to put the VM in order first returns true,
    /// and then ends as if it were cancelled. Any other is dropped.
    fn outlives_its_client(&mut self) -> bool {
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

    /// An end of the guest that one job survives is no news for the others.
    pub(super) fn tell_jobs(&mut self, report: &Report) {
        let is_survived = report.halts() && self.a_job_survives_the_guest();
        self.advance_jobs(|job, control| {
            (!is_survived || job.survives_the_guest()).then(|| job.on_report(control, report))?
        });
    }

    pub(super) fn wake_due_jobs(&mut self) {
        self.advance_jobs(|job, control| match job.deadline() {
            Some(deadline) if deadline <= Instant::now() => job.on_deadline(control),
            _ => None,
        });
    }

    /// Also ends the jobs whose client has left.
    fn advance_jobs(&mut self, step: impl Fn(&mut dyn Job, &mut Self) -> Outcome) {
        // Only the job in hand is out of the list, so it can ask after the others.
        for _ in 0..self.jobs.len() {
            let (caller, mut job) = self.jobs.remove(0);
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
                None if wanted || job.outlives_its_client() => self.jobs.push((caller, job)),
                None => self.reply(caller, Err(qmp::Error::new("the client has left"))),
            }
        }
    }
}
