//! The one owner of the run state: what may follow what. Every change goes through `update`.

use std::time::Instant;

use super::status::{ExitReason, Notification, Reset, RunState, Status};
use super::{Machine, Result};
use crate::config::OnReset;
use crate::events::VmEvent;
use crate::sys::log;

const NO_KERNEL: &str =
    "a snapshot holds no kernel to start afresh; give --kernel along with --restore";

impl Machine {
    pub fn status(&self) -> &Status {
        &self.status
    }

    /// Makes a change, has the vCPUs and the devices follow, and tells the clients. If KVM fails on
    /// the way, the VM ends.
    fn update(&mut self, change: impl FnOnce(&mut Status)) -> Result {
        let was_running = self.status.is_running();
        change(&mut self.status);
        let result = match (self.status.is_paused(), self.threads_paused) {
            (true, false) => self.pause_threads(),
            (false, true) if !self.status.is_ending() => {
                self.status.resumed_at = Instant::now();
                self.resume_threads()
            }
            _ => Ok(()),
        };
        self.end_on_error(result)?;
        match (was_running, self.status.is_running()) {
            (true, false) => (self.notify)(Notification::Stop),
            (false, true) => (self.notify)(Notification::Resume),
            _ => {}
        }
        Ok(())
    }

    pub fn stop(&mut self) -> Result {
        self.update(|status| {
            status.saving = status.saving.map(|_| false);
            if status.is_running() {
                status.state = RunState::Paused;
            }
        })
    }

    pub fn cont(&mut self) -> Result {
        self.status.check_resumable()?;
        self.update(|status| status.state = RunState::Running)
    }

    /// No client is told of a hold, and `stop` and `cont` still decide what follows it.
    pub fn set_held(&mut self, held: bool) -> Result {
        self.update(|status| status.held = held)
    }

    pub fn set_debugged(&mut self, debugged: bool) -> Result {
        self.update(|status| status.debugged = debugged)
    }

    /// Stops the VM, and keeps it as it is until [`Machine::finish_saving`].
    pub fn begin_saving(&mut self) -> Result {
        let resume = self.status.is_running();
        self.stop()?;
        self.update(|status| status.saving = Some(resume))
    }

    /// A VM that was running goes on, unless it is to `stay`. Tells whether that has kept it paused.
    pub fn finish_saving(&mut self, stay: bool) -> bool {
        let resume = self.status.saving == Some(true);
        // A guest that has ended meanwhile stays as it is.
        if self.update(|status| status.saving = None).is_ok() && resume && !stay {
            drop(self.cont());
        }
        resume && stay
    }

    /// Begins a reset. A VM that was running then runs on, and any other waits for `cont`.
    pub fn reset(&mut self, by_guest: bool) -> Result {
        if self.config.kernel_unknown {
            return Err(NO_KERNEL.into());
        }
        self.update(|status| status.reset = Some(Reset::Draining { by_guest }))?;
        self.shared.devices.reset();
        self.shared.events.discard_halts();
        if self.shared.devices.drain().is_pending() {
            return Ok(());
        }
        let result = self.rebuild(true);
        self.end_on_error(result)?;
        (self.notify)(Notification::Reset { by_guest });
        self.update(|status| status.reset = Some(Reset::Done))
    }

    /// A change that fails has ended the VM, so its error needs no further care here.
    pub fn handle_event(&mut self, event: VmEvent) {
        let reboots = self.config.on_reset == OnReset::Reboot;
        match event {
            _ if self.status.is_ending() => {}
            VmEvent::Ended(..) | VmEvent::Debug { .. } | VmEvent::Written => {}
            VmEvent::Hsm { hart, stopped } => (self.notify)(Notification::Hsm { hart, stopped }),
            VmEvent::Quit => self.end(ExitReason::Quit),
            VmEvent::PowerOff { failure: false } => self.end(ExitReason::PowerOff),
            VmEvent::PowerOff { failure: true } => self.end_or_keep(ExitReason::Failure),
            VmEvent::Fault(cause) => {
                log::warn(format_args!("the guest crashed: {cause}"));
                self.end_or_keep(ExitReason::Crash);
            }
            VmEvent::Reboot if reboots && self.config.kernel_unknown => {
                log::warn(format_args!("the guest rebooted, but {NO_KERNEL}"));
                self.end(ExitReason::Reset);
            }
            VmEvent::Reboot if reboots => drop(self.reset(true)),
            VmEvent::Reboot => self.end_or_keep(ExitReason::Reset),
            VmEvent::Drained => {
                if let Some(Reset::Draining { by_guest }) = self.status.reset {
                    drop(self.reset(by_guest));
                }
                self.shared.unpark_all();
            }
            VmEvent::Reset => drop(self.update(|status| {
                status.reset = None;
                if !status.is_running() {
                    status.state = RunState::Prelaunch;
                }
            })),
        }
    }

    /// Does what `--on-reset` says for a guest that cannot go on.
    fn end_or_keep(&mut self, reason: ExitReason) {
        let (is_kept, is_panic) = (
            self.config.on_reset == OnReset::Pause,
            reason != ExitReason::Reset,
        );
        if is_panic {
            (self.notify)(Notification::Panic { is_kept });
        }
        if !is_kept {
            match reason {
                ExitReason::Failure => log::warn("the guest powered off, and reported a failure"),
                ExitReason::Reset => log::warn("the guest rebooted, and --on-reset is exit"),
                _ => {}
            }
            return self.end(reason);
        }
        log::warn(
            "the guest has ended, and is kept for a look; `hartbreak reset` or `hartbreak quit` goes on",
        );
        // A panic that pauses is no shutdown, and a client that heard of one might end the VM.
        if !is_panic {
            (self.notify)(Notification::Shutdown(Some(reason)));
        }
        let state = if is_panic {
            RunState::Panicked
        } else {
            RunState::Shutdown
        };
        drop(self.update(|status| status.state = state));
        self.shared.events.discard_halts();
    }

    pub fn end(&mut self, reason: ExitReason) {
        if !self.status.is_ending() {
            (self.notify)(Notification::Shutdown(Some(reason)));
            drop(self.update(|status| status.exit = Some(Ok(reason))));
        }
    }

    /// For a step that leaves the VM unfit to run if it fails.
    pub fn end_on_error<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            (self.notify)(Notification::Shutdown(None));
            drop(self.update(|status| status.exit = Some(Err(error.to_string().into()))));
        })
    }

    /// Why the VM has ended, once it has.
    pub fn exit(&self) -> Option<Result<ExitReason>> {
        let exit = self.status.exit.as_ref()?.as_ref();
        Some(exit.copied().map_err(|error| error.to_string().into()))
    }
}
