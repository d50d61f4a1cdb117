//! Writing a paused VM to a client's file. A thread does it, so the loop serves everyone meanwhile.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::json;

use super::{Answer, Result, value};
use crate::qmp::files::{PROGRESS_EVENT, Written};
use crate::qmp::{self, Caller};
use crate::snapshot::pages::Progress;
use crate::sync::lock;
use crate::vm::control::Control;
use crate::vm::control::jobs::{Job, Outcome};
use crate::vm::control::lifecycle::RunState;
use crate::vm::reports::Report;

const PROGRESS_PERIOD: Duration = Duration::from_millis(250);

/// While [`Control`] has one of these, a file is being written and the VM must stay as it is.
pub struct Writing {
    /// The VM was paused for this, and is to go on afterwards.
    resume: bool,
}

/// What the thread and the job share.
#[derive(Default)]
struct Work {
    done: AtomicU64,
    total: AtomicU64,
    abandoned: AtomicBool,
    /// The bytes of RAM that were stored.
    result: Mutex<Option<io::Result<u64>>>,
}

struct Waiter {
    work: Arc<Work>,
    next_notice: Instant,
    /// Whether to leave the VM paused if all goes well.
    hold: bool,
}

impl Control<'_> {
    /// Refuses a command that would change what is being written, or resume a guest that is being
    /// reset. An event that is raised now only becomes pending, after the moment that the file shows.
    pub fn admit(&mut self, command: &str) -> Result<()> {
        let is_harmless = matches!(command, "quit" | "inject-sse" | "inject-nmi" | "job-cancel")
            || command.starts_with("query-");
        if self.pending_reset.is_some()
            && !is_harmless
            && !matches!(command, "stop" | "system_reset")
        {
            return Err(qmp::Error::new(
                "a reset waits for a write that a disk has yet to finish; try again when it is done",
            ));
        }
        // It writes its record to RAM.
        if self.is_held && command == "inject-memory-error" {
            return Err(qmp::Error::new(
                "a sweep is moving the guest's memory; try again in a moment",
            ));
        }
        match (&mut self.writing, command) {
            (None, _) => {}
            (Some(writing), "stop") => writing.resume = false,
            _ if is_harmless => {}
            _ => {
                return Err(qmp::Error::new(
                    "a snapshot or a dump is being written; try again when it is done",
                ));
            }
        }
        Ok(())
    }

    /// Takes the descriptor that the caller passed, if nothing can be lost by writing to it.
    pub fn take_empty_file(&self, caller: &Caller, name: &str) -> Result<File> {
        let server = self.server.as_ref();
        let server = server.ok_or_else(|| qmp::Error::new("there is no control socket"))?;
        let file = File::from(server.borrow_mut().take_descriptor(caller, name)?);
        let metadata = file.metadata().map_err(qmp::Error::new)?;
        // SAFETY: the descriptor is open, and no pointer is passed.
        let flags = unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETFL) };
        let is_writable = flags & libc::O_ACCMODE != libc::O_RDONLY && flags & libc::O_APPEND == 0;
        if !(metadata.is_file() && metadata.len() == 0 && is_writable) {
            return Err(qmp::Error::new(format!(
                "the descriptor {name:?} must be of an empty regular file, open for writing and not for appending"
            )));
        }
        Ok(file)
    }

    /// Pauses the VM, has `prepare` look at it, and runs what that returns on a thread. A VM that
    /// was running goes on afterwards, unless `hold` is set and all went well.
    pub fn write_paused<W>(
        &mut self,
        hold: bool,
        prepare: impl FnOnce(&mut Self) -> Result<W>,
    ) -> Result
    where
        W: FnOnce(Progress) -> io::Result<u64> + Send + 'static,
    {
        self.machine.shared.breakpoints.check_absent()?;
        let resume = self.state == RunState::Running;
        self.stop()?;
        // A hart may have halted as the pause came.
        self.take_reports();
        self.writing = Some(Writing { resume });
        let started = prepare(self).and_then(|write| self.spawn(write));
        let work = started.inspect_err(|_| self.finish_writing())?;
        Ok(Answer::Later(Box::new(Waiter {
            work,
            next_notice: Instant::now() + PROGRESS_PERIOD,
            hold,
        })))
    }

    fn spawn(
        &self,
        write: impl FnOnce(Progress) -> io::Result<u64> + Send + 'static,
    ) -> Result<Arc<Work>> {
        let shared = Arc::new(Work::default());
        let (work, reports) = (shared.clone(), self.machine.shared.reports().clone());
        let body = move || {
            let result = write(&mut |done, total| {
                work.total.store(total, Relaxed);
                work.done.store(done, Relaxed);
                match work.abandoned.load(Relaxed) {
                    true => Err(io::Error::other("the client has left")),
                    false => Ok(()),
                }
            });
            *lock(&work.result) = Some(result);
            reports.send(Report::Written);
        };
        let thread = std::thread::Builder::new().name("writer".into());
        thread.spawn(body).map_err(qmp::Error::new)?;
        Ok(shared)
    }

    /// The thread has ended, whether or not anybody still waits for it.
    pub fn finish_writing(&mut self) {
        // The writer's buffers leave holes all over the heap, which would stay resident.
        // SAFETY: it takes no pointer, and touches only free memory.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0);
        }
        if self.writing.take().is_some_and(|writing| writing.resume) {
            // A guest that has ended meanwhile stays as it is.
            drop(self.cont());
        }
    }
}

impl Job for Waiter {
    fn deadline(&self) -> Option<Instant> {
        Some(self.next_notice)
    }

    fn on_deadline(&mut self, control: &mut Control) -> Outcome {
        self.next_notice = Instant::now() + PROGRESS_PERIOD;
        let (done, total) = (self.work.done.load(Relaxed), self.work.total.load(Relaxed));
        control.emit(PROGRESS_EVENT, Some(json!({"done": done, "total": total})));
        None
    }

    fn on_report(&mut self, control: &mut Control, report: &Report) -> Outcome {
        let Report::Written = report else {
            return None;
        };
        let result = lock(&self.work.result).take()?;
        let writing = control.writing.as_mut()?;
        let held = self.hold && writing.resume && result.is_ok();
        writing.resume &= !held;
        Some(match result {
            Ok(stored) => value(Written { stored, held }),
            Err(error) => Err(qmp::Error::new(format!("cannot write the file: {error}"))),
        })
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.work.abandoned.store(true, Relaxed);
    }
}
