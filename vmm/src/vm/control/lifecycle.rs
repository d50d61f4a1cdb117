//! The VM's run state: what may follow what, and the QMP event that tells of each change.

use std::time::Instant;

use serde_json::json;

use super::Control;
use super::commands::{Answer, Result, now, value};
use super::jobs::{Job, Outcome};
use crate::options::{Ending, OnReset};
use crate::qmp::{self, schema};
use crate::vm::hart::Link;
use crate::vm::reports::Report;
use crate::vm::state::Capture;
use crate::vm::state::lease;
use crate::{log, vm};

const NO_KERNEL: &str =
    "a snapshot holds no kernel to start afresh; give --kernel along with --restore";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunState {
    /// Paused before the guest's first instruction.
    Prelaunch,
    Running,
    Paused,
    /// The guest rebooted under `--on-reset pause`. Only a reset leads on from here.
    Shutdown,
    /// The same, after a crash or a reported failure.
    Panicked,
}

/// A `system_reset` that waits for a disk. The reset goes on if its client leaves.
struct AwaitReset;

impl Job for AwaitReset {
    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn on_deadline(&mut self, _: &mut Control) -> Outcome {
        None
    }

    fn on_report(&mut self, _: &mut Control, report: &Report) -> Outcome {
        matches!(report, Report::Reset).then(|| value(json!({})))
    }
}

impl Control<'_> {
    /// `query-status`
    pub(super) fn status(&self) -> schema::Status {
        let name = match self.state {
            RunState::Prelaunch => "prelaunch",
            RunState::Running => "running",
            RunState::Paused if self.gdb_has_stopped() => "debug",
            RunState::Paused => "paused",
            RunState::Shutdown => "shutdown",
            RunState::Panicked => "guest-panicked",
        };
        schema::Status {
            running: self.state == RunState::Running,
            status: name.into(),
        }
    }

    /// Every change of state goes through here. If KVM fails on the way, the VM ends.
    fn change_to(&mut self, state: RunState) -> Result<()> {
        let was = std::mem::replace(&mut self.state, state);
        let (result, event) = match (was == RunState::Running, state == RunState::Running) {
            (true, false) => (self.machine.pause(), "STOP"),
            (false, true) => (self.resume_machine(), "RESUME"),
            _ => return Ok(()),
        };
        self.end_on_error(result)?;
        self.emit(event, None);
        Ok(())
    }

    /// Lets the guest go on, if it is to run and nothing holds it.
    fn resume_machine(&mut self) -> std::result::Result<(), vm::Error> {
        if self.is_paused() || self.ending.is_some() {
            return Ok(());
        }
        self.resumed_at = Instant::now();
        self.machine.resume()
    }

    /// Whether the guest stands still, by its run state, for a hold or halfway through a reset.
    pub(super) fn is_paused(&self) -> bool {
        self.state != RunState::Running || self.is_held || self.pending_reset.is_some()
    }

    /// Keeps the guest still while its memory is worked on. The run state stays as it is, so no
    /// client is told, and `stop` and `cont` still decide what follows.
    pub(super) fn hold(&mut self) -> Result<()> {
        self.is_held = true;
        let result = self.machine.pause();
        self.end_on_error(result)
    }

    pub(super) fn release_hold(&mut self) -> Result<()> {
        self.is_held = false;
        let result = self.resume_machine();
        self.end_on_error(result)
    }

    /// Returns a held VM to a capture. An error leaves it half reset, and so ends it.
    pub(super) fn roll_back(&mut self, capture: &Capture) -> Result<()> {
        let result = self.machine.roll_back(capture);
        self.machine.shared.reports().discard_halts();
        self.end_on_error(result)
    }

    pub(super) fn end_on_error<T>(
        &mut self,
        result: std::result::Result<T, vm::Error>,
    ) -> Result<T> {
        result.map_err(|error| {
            let reply = qmp::Error::new(&error);
            self.emit(
                "SHUTDOWN",
                Some(json!({"guest": false, "reason": "host-error"})),
            );
            self.ending = Some(Err(error));
            reply
        })
    }

    pub(super) fn stop(&mut self) -> Result<()> {
        match self.state {
            RunState::Running => self.change_to(RunState::Paused),
            _ => Ok(()),
        }
    }

    pub(super) fn cont(&mut self) -> Result<()> {
        self.admit("cont")?;
        if self.gdb_has_stopped() {
            return Err(qmp::Error::new(
                "gdb has stopped the guest; continue or detach there",
            ));
        }
        // A hart may have halted as the pause came, and must not be sent on.
        self.take_reports();
        if self.ending.is_some() || matches!(self.state, RunState::Shutdown | RunState::Panicked) {
            return Err(qmp::Error::new(
                "the guest has ended and cannot go on; reset the VM first (system_reset)",
            ));
        }
        self.change_to(RunState::Running)
    }

    pub(super) fn system_reset(&mut self) -> Result {
        if self.machine.options.kernel_unknown {
            return Err(qmp::Error::new(NO_KERNEL));
        }
        self.reset(false, "host-qmp-system-reset")?;
        match self.pending_reset {
            Some(_) => Ok(Answer::Later(Box::new(AwaitReset))),
            None => now(json!({})),
        }
    }

    /// A VM that was running runs on; any other waits for `cont`. Loading a kernel reuses memory, so
    /// the reset is put off while a disk may still read some.
    fn reset(&mut self, guest: bool, reason: &'static str) -> Result<()> {
        let result = self.machine.reset_devices();
        self.pending_reset = matches!(result, Ok(false)).then_some((guest, reason));
        if self.pending_reset.is_some() {
            self.machine.shared.reports().discard_halts();
            return Ok(());
        }
        let result = result.and_then(|_| self.machine.reset());
        self.end_on_error(result)?;
        // What the old boot's harts said last is no longer true of the VM.
        self.machine.shared.reports().discard_halts();
        self.tell_jobs(&Report::Reset);
        self.tell_gdb(&Report::Reset);
        self.emit("RESET", Some(json!({"guest": guest, "reason": reason})));
        if self.state != RunState::Running {
            return self.change_to(RunState::Prelaunch);
        }
        let result = self.resume_machine();
        self.end_on_error(result)
    }

    /// Makes way for a writer of the snapshot file, if one has come. Tells whether RAM is still
    /// what the guest left there; if not, the VM is ending.
    pub(super) fn secure_memory(&mut self) -> bool {
        if !lease::is_wanted() {
            return true;
        }
        self.ending.is_none() && {
            let result = self.machine.let_go_of_file();
            self.end_on_error(result).is_ok()
        }
    }

    /// A change that fails has ended the VM, so its error needs no further care here.
    pub(super) fn heed(&mut self, report: Report) {
        let action = self.machine.options.on_reset;
        let ending = match report {
            _ if self.ending.is_some() => return,
            Report::Ended(..) | Report::Debug { .. } | Report::Reset => return,
            Report::Hart { hart, stopped } => {
                return self.emit(
                    if stopped {
                        "HART_STOPPED"
                    } else {
                        "HART_STARTED"
                    },
                    Some(json!({"hart": hart})),
                );
            }
            Report::Quit => return self.end(Ending::Quit),
            Report::PowerOff { failure: false } => return self.end(Ending::PowerOff),
            Report::Written => return self.finish_writing(),
            Report::Drained => {
                if let Some((guest, reason)) = self.pending_reset {
                    drop(self.reset(guest, reason));
                }
                return self.machine.shared.links().iter().for_each(Link::unpark);
            }
            Report::Reboot if action == OnReset::Reboot && self.machine.options.kernel_unknown => {
                log::warn(format_args!("the guest rebooted, but {NO_KERNEL}"));
                Ending::Reset
            }
            Report::Reboot if action == OnReset::Reboot => {
                return drop(self.reset(true, "guest-reset"));
            }
            Report::Reboot => Ending::Reset,
            Report::PowerOff { failure: true } => Ending::Failure,
            Report::Fault(cause) => {
                log::warn(format_args!("the guest crashed: {cause}"));
                Ending::Crash
            }
        };
        let keep = action == OnReset::Pause;
        if ending != Ending::Reset {
            self.emit(
                "GUEST_PANICKED",
                Some(json!({"action": if keep { "pause" } else { "poweroff" }})),
            );
        }
        if !keep {
            return self.end(ending);
        }
        log::warn(
            "the guest has ended, and is kept for a look; `hartbreak reset` or `hartbreak quit` goes on",
        );
        // A panic that pauses is no shutdown, and a client that heard of one might end the VM.
        let state = if ending == Ending::Reset {
            self.announce(ending);
            RunState::Shutdown
        } else {
            RunState::Panicked
        };
        drop(self.change_to(state));
        self.machine.shared.reports().discard_halts();
    }

    pub(super) fn end(&mut self, ending: Ending) {
        if self.ending.is_some() {
            return;
        }
        match ending {
            Ending::Failure => log::warn("the guest powered off, and reported a failure"),
            Ending::Reset if self.machine.options.on_reset == OnReset::Exit => {
                log::warn("the guest rebooted, and --on-reset is exit")
            }
            _ => {}
        }
        self.announce(ending);
        self.ending = Some(Ok(ending));
    }

    fn announce(&self, ending: Ending) {
        let (guest, reason) = match ending {
            Ending::PowerOff => (true, "guest-shutdown"),
            Ending::Failure | Ending::Crash => (true, "guest-panic"),
            Ending::Reset => (true, "guest-reset"),
            Ending::Quit => (false, "host-qmp-quit"),
            Ending::Signal(_) => (false, "host-signal"),
        };
        self.emit("SHUTDOWN", Some(json!({"guest": guest, "reason": reason})));
    }
}
