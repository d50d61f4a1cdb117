//! The running jobs: their deadlines, IDs, progress and cancellation.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::events::VmEvent;
use crate::machine::Result;
use crate::machine::job::{Job, JobProgress, Json, Outcome};

const PROGRESS_PERIOD: Duration = Duration::from_millis(250);
const MAX_ID: usize = 256;

/// Who hears of a job's progress.
#[derive(Debug, PartialEq, Eq)]
pub enum Audience {
    Nobody,
    /// Its client, which has given this `job-id`.
    Client(String),
    Everybody,
}

/// The data of a progress event.
#[derive(Serialize)]
pub struct Report<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<&'a str>,
    #[serde(flatten)]
    progress: JobProgress,
}

/// The way back to the clients.
pub trait Clients {
    type Caller;
    fn is_listening(&self, caller: &Self::Caller) -> bool;
    fn report(&self, caller: &Self::Caller, report: Report);
    fn reply(&self, caller: Self::Caller, result: Result<Json>);
}

struct Entry<C, M> {
    caller: C,
    job: Box<dyn Job<M>>,
    audience: Audience,
    next_report: Option<Instant>,
    /// It has been cancelled, and is yet to act on that.
    is_due: bool,
    has_client: bool,
}

pub struct Jobs<C: Clients, M> {
    pub clients: C,
    entries: Vec<Entry<C::Caller, M>>,
}

impl<C: Clients, M> Jobs<C, M> {
    pub fn new(clients: C) -> Self {
        Self {
            clients,
            entries: Vec::new(),
        }
    }

    /// Call it before the job starts.
    pub fn audience_for(&mut self, id: Option<&str>) -> Result<Audience> {
        match id {
            None => Ok(Audience::Nobody),
            Some(id) if id.len() > MAX_ID => {
                Err(format!("a job-id has at most {MAX_ID} bytes").into())
            }
            Some(id) if self.find(id).is_some() => {
                Err(format!("the job-id {id:?} is in use").into())
            }
            Some(id) => Ok(Audience::Client(id.into())),
        }
    }

    pub fn add(&mut self, caller: C::Caller, job: Box<dyn Job<M>>, audience: Audience) {
        let next_report = (audience != Audience::Nobody).then(|| Instant::now() + PROGRESS_PERIOD);
        self.entries.push(Entry {
            caller,
            job,
            audience,
            next_report,
            is_due: false,
            has_client: true,
        });
    }

    /// The job ends early, and replies with what it has.
    pub fn cancel(&mut self, id: &str) -> Result {
        let entry = self
            .find(id)
            .ok_or_else(|| format!("no running job has the id {id:?}"))?;
        entry.job.cancel();
        entry.is_due = true;
        Ok(())
    }

    fn find(&mut self, id: &str) -> Option<&mut Entry<C::Caller, M>> {
        let mut entries = self.entries.iter_mut();
        entries.find(|entry| matches!(&entry.audience, Audience::Client(own) if own == id))
    }

    /// When [`Jobs::run_due`] has something to do.
    pub fn deadline(&self) -> Option<Instant> {
        let times = |entry: &Entry<_, M>| {
            [
                entry.job.deadline(),
                entry.next_report,
                entry.is_due.then(Instant::now),
            ]
        };
        self.entries.iter().flat_map(times).flatten().min()
    }

    pub fn run_due(&mut self, machine: &mut M) {
        self.advance(|entry| {
            let is_late = entry
                .job
                .deadline()
                .is_some_and(|due| due <= Instant::now());
            (std::mem::take(&mut entry.is_due) || is_late)
                .then(|| entry.job.on_deadline(machine))?
        });
    }

    /// Tells whether the event is an end of the guest that a job survives. Only that job hears of it.
    pub fn on_event(&mut self, machine: &mut M, event: &VmEvent) -> bool {
        let is_survived = event.halts()
            && self
                .entries
                .iter()
                .any(|entry| entry.job.survives_the_guest());
        self.advance(|Entry { job, .. }| {
            (!is_survived || job.survives_the_guest()).then(|| job.on_event(machine, event))?
        });
        is_survived
    }

    pub fn abort_all(&mut self) {
        self.advance(|_| Some(Err("the VM ended before the command had finished".into())));
    }

    /// Also reports progress, and ends the jobs whose client has left.
    fn advance(&mut self, mut step: impl FnMut(&mut Entry<C::Caller, M>) -> Outcome) {
        for _ in 0..self.entries.len() {
            let mut entry = self.entries.remove(0);
            let mut outcome = step(&mut entry);
            if outcome.is_none() && entry.has_client && !self.clients.is_listening(&entry.caller) {
                outcome =
                    (!entry.job.outlives_its_client()).then(|| Err("the client has left".into()));
                entry.job.cancel();
                (entry.has_client, entry.is_due) = (false, true);
            }
            if let Some(result) = outcome {
                // The job lets go of the VM before its client hears that it has.
                drop(entry.job);
                self.clients.reply(entry.caller, result);
                continue;
            }
            if entry.next_report.is_some_and(|due| due <= Instant::now()) {
                let id = match &entry.audience {
                    Audience::Client(id) => Some(&**id),
                    _ => None,
                };
                let progress = entry.job.progress();
                self.clients.report(&entry.caller, Report { id, progress });
                entry.next_report = Some(Instant::now() + PROGRESS_PERIOD);
            }
            self.entries.push(entry);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::machine::job::value;

    /// The replies. A caller is whether it still listens.
    impl Clients for RefCell<Vec<String>> {
        type Caller = bool;
        fn is_listening(&self, caller: &bool) -> bool {
            *caller
        }
        fn report(&self, _: &bool, _: Report) {}
        fn reply(&self, _: bool, result: Result<Json>) {
            self.borrow_mut()
                .push(result.map_or_else(|error| error.to_string(), |json| json.to_string()));
        }
    }

    /// Counts the events that it hears, and replies when it is cancelled.
    struct Counter {
        is_sweep: bool,
    }

    impl Job<u32> for Counter {
        fn on_deadline(&mut self, heard: &mut u32) -> Outcome {
            Some(value(*heard))
        }
        fn on_event(&mut self, heard: &mut u32, _: &VmEvent) -> Outcome {
            *heard += 1;
            None
        }
        fn survives_the_guest(&self) -> bool {
            self.is_sweep
        }
        fn outlives_its_client(&mut self) -> bool {
            self.is_sweep
        }
    }

    #[test]
    fn an_id_is_unique_until_its_job_is_cancelled() {
        let mut jobs = Jobs::new(RefCell::new(Vec::new()));
        let audience = jobs.audience_for(Some("a")).unwrap();
        jobs.add(true, Box::new(Counter { is_sweep: false }), audience);
        assert!(jobs.audience_for(Some("a")).is_err() && jobs.cancel("b").is_err());
        jobs.run_due(&mut 1);
        jobs.cancel("a").unwrap();
        jobs.run_due(&mut 2);
        assert_eq!(jobs.clients.take(), ["2"]);
        assert!(jobs.audience_for(Some("a")).is_ok() && jobs.deadline().is_none());
    }

    #[test]
    fn a_job_that_cleans_up_outlives_the_guest_and_its_client() {
        let (mut jobs, mut heard) = (Jobs::new(RefCell::new(Vec::new())), 0);
        for is_sweep in [false, true] {
            jobs.add(false, Box::new(Counter { is_sweep }), Audience::Nobody);
        }
        assert!(jobs.on_event(&mut heard, &VmEvent::Reboot));
        assert_eq!(jobs.clients.take(), ["the client has left"]);
        jobs.run_due(&mut heard);
        assert_eq!(jobs.clients.take(), ["1"]);
    }
}
