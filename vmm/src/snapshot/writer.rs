//! Writing a paused VM to a client's file. A thread does it, so the loop serves everyone meanwhile.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::events::VmEvent;
use crate::machine::job::{Job, JobProgress, Outcome, value};
use crate::machine::{Busy, Machine, Result};
use crate::sys::progress::Progress;
use crate::sys::sync::{self, lock};

/// The job's reply.
#[derive(Debug, Deserialize, Serialize)]
pub struct Written {
    /// The bytes of RAM that are not holes in the file.
    pub stored: u64,
    /// The VM was running, and has been left paused.
    pub held: bool,
}

/// Runs on the thread, and returns the bytes of RAM that it stored.
type Write = Box<dyn FnOnce(Progress) -> io::Result<u64> + Send>;
type Prepare = Box<dyn FnOnce(&Machine) -> Result<Write>>;

/// What the thread and the job share.
#[derive(Default)]
struct Work {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
    result: Mutex<Option<io::Result<u64>>>,
}

pub struct Writer {
    /// It waits a turn of the loop, as a vCPU may have halted when the pause came.
    prepare: Option<Prepare>,
    work: Arc<Work>,
    /// Whether to leave the VM paused if all goes well.
    stay: bool,
}

impl Writer {
    pub fn start(
        machine: &mut Machine,
        stay: bool,
        prepare: impl FnOnce(&Machine) -> Result<Write> + 'static,
    ) -> Result<Box<dyn Job>> {
        if let Some(patches) = machine.code_patches().filter(|it| !it.is_resting()) {
            return Err(patches.in_use());
        }
        machine.begin_saving()?;
        Ok(Box::new(Self {
            prepare: Some(Box::new(prepare)),
            work: Arc::default(),
            stay,
        }))
    }

    fn spawn(&self, machine: &Machine, write: Write) -> Result {
        let (work, events) = (self.work.clone(), machine.shared.events.clone());
        sync::spawn("writer", move || {
            let result = write(&mut |done, total| {
                work.total.store(total, Relaxed);
                work.done.store(done, Relaxed);
                match work.cancelled.load(Relaxed) {
                    true => Err(io::Error::other("the client has left")),
                    false => Ok(()),
                }
            });
            *lock(&work.result) = Some(result);
            events.send(VmEvent::Written);
        })?;
        Ok(())
    }
}

impl Job for Writer {
    fn deadline(&self) -> Option<Instant> {
        self.prepare.as_ref().map(|_| Instant::now())
    }

    fn on_deadline(&mut self, machine: &mut Machine) -> Outcome {
        let prepare = self.prepare.take()?;
        let prepared = machine
            .status()
            .check_idle(&[Busy::Saving])
            .and_then(|()| prepare(machine));
        let error = prepared
            .and_then(|write| self.spawn(machine, write))
            .err()?;
        machine.finish_saving(false);
        Some(Err(error))
    }

    fn on_event(&mut self, machine: &mut Machine, event: &VmEvent) -> Outcome {
        let result =
            matches!(event, VmEvent::Written).then(|| lock(&self.work.result).take())??;
        let held = machine.finish_saving(self.stay && result.is_ok());
        Some(match result {
            Ok(stored) => value(Written { stored, held }),
            Err(error) => Err(format!("cannot write the file: {error}").into()),
        })
    }

    fn progress(&mut self) -> JobProgress {
        let (done, total) = (self.work.done.load(Relaxed), self.work.total.load(Relaxed));
        JobProgress::new(done, total)
    }

    fn cancel(&mut self) {
        self.work.cancelled.store(true, Relaxed);
    }

    fn outlives_its_client(&mut self) -> bool {
        true
    }
}
