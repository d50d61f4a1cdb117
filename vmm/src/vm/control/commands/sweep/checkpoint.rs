//! A sweep's way back: taking a snapshot in memory, rolling back to it, and leaving the VM in order.

use std::time::{Duration, Instant};

use crate::qmp::Error;
use crate::vm::control::Control;
use crate::vm::control::commands::Result;
use crate::vm::control::lifecycle::RunState;
use crate::vm::state::Capture;

/// How long the main loop moves memory before it serves everybody else.
const SLICE: Duration = Duration::from_millis(10);

pub struct Checkpoint {
    capture: Capture,
    /// Then the VM is left just as it was found.
    pub was_paused: bool,
    pub rollbacks: u64,
}

impl Checkpoint {
    /// Leaves the VM running as clients see it, but held until [`Checkpoint::advance`] is done.
    pub fn begin(control: &mut Control) -> Result<Self> {
        let was_paused = control.state != RunState::Running;
        control.hold()?;
        let refused = |error| Error::new(format!("a sweep needs a snapshot: {error}"));
        let begun = (control.machine.capture().map_err(refused)).and_then(|capture| {
            was_paused.then(|| control.cont()).transpose()?;
            Ok(Self {
                capture,
                was_paused,
                rollbacks: 0,
            })
        });
        begun.or_else(|error| control.release_hold().and(Err(error)))
    }

    /// Works on the snapshot for a while, and tells whether it is complete.
    pub fn advance(&mut self, control: &mut Control) -> Result<bool> {
        self.check_memory()?;
        for_a_slice(|| (control.machine.advance_capture(&mut self.capture)).map_err(Error::new))
    }

    pub fn check_memory(&self) -> Result<()> {
        self.capture.check_memory(0).map_err(Error::new)
    }

    /// Rolls back a VM that is held. A refusal changes nothing, and any other error ends the VM.
    pub fn roll_back(&mut self, control: &mut Control) -> Result<()> {
        if let Some(disk) = control.machine.disk_written_since(&self.capture) {
            return Err(Error::new(format!(
                "the guest has written to the disk {disk:?}, so it cannot go back to the snapshot \
                 and stays as it is now"
            )));
        }
        control.roll_back(&self.capture).map_err(|error| {
            Error::new(format!(
                "going back to the snapshot failed, which ends the VM: {}",
                error.desc
            ))
        })?;
        self.rollbacks += 1;
        Ok(())
    }

    /// Gives a held VM its RAM back for a while, and tells whether that is done. An error ends the VM.
    pub fn release(&mut self, control: &mut Control) -> Result<bool> {
        for_a_slice(|| {
            let step = control.machine.release_capture(&mut self.capture);
            control.end_on_error(step)
        })
    }
}

/// Repeats `step` until it is done or its time is up, and tells which.
fn for_a_slice(mut step: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < SLICE {
        if step()? {
            return Ok(true);
        }
    }
    Ok(false)
}
