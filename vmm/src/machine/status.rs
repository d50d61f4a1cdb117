//! A VM's run state, as data.

use std::time::Instant;

use super::Result;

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

/// Why a VM ended. Status 1 is for our own errors and 2 for a wrong command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitReason {
    PowerOff,
    Quit,
    /// The guest powered off, giving a system failure as its reason.
    Failure,
    /// The guest rebooted under `--on-reset exit`.
    Reset,
    /// The guest did something that KVM cannot go on from.
    Crash,
    Signal(u8),
}

impl ExitReason {
    pub fn status(self) -> u8 {
        match self {
            Self::PowerOff | Self::Quit => 0,
            Self::Failure => 3,
            Self::Reset => 4,
            Self::Crash => 5,
            Self::Signal(number) => 128 + number,
        }
    }
}

/// Work in progress, which rules out some commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Busy {
    Resetting,
    Held,
    Saving,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reset {
    /// Loading a kernel reuses memory, so it is put off while a disk may still read some.
    Draining { by_guest: bool },
    /// The guest waits until jobs and gdb have heard of it.
    Done,
}

/// A change that clients are told of.
#[derive(Clone, Copy, Debug)]
pub enum Notification {
    Stop,
    Resume,
    Reset {
        by_guest: bool,
    },
    Panic {
        is_kept: bool,
    },
    /// Without a reason, the cause is an error of ours.
    Shutdown(Option<ExitReason>),
    Hsm {
        hart: usize,
        stopped: bool,
    },
}

pub struct Status {
    /// As clients see it.
    pub state: RunState,
    /// gdb shows the guest as stopped, so nobody else may resume it.
    pub debugged: bool,
    /// When the guest last began to run.
    pub resumed_at: Instant,
    /// The guest is kept still while its memory is worked on, whatever `state` says.
    pub(super) held: bool,
    pub(super) reset: Option<Reset>,
    /// A file is being written. It holds whether the VM is to go on afterwards.
    pub(super) saving: Option<bool>,
    pub(super) exit: Option<Result<ExitReason>>,
}

impl Status {
    pub(super) fn new() -> Self {
        Self {
            state: RunState::Prelaunch,
            debugged: false,
            resumed_at: Instant::now(),
            held: false,
            reset: None,
            saving: None,
            exit: None,
        }
    }

    pub fn is_running(&self) -> bool {
        self.state == RunState::Running
    }

    /// Whether the guest stands still, by its run state, for a hold or halfway through a reset.
    pub fn is_paused(&self) -> bool {
        !self.is_running() || self.held || self.reset.is_some()
    }

    pub fn is_ending(&self) -> bool {
        self.exit.is_some()
    }

    /// Whether only a reset leads on, if anything does.
    pub fn guest_has_ended(&self) -> bool {
        self.is_ending() || matches!(self.state, RunState::Shutdown | RunState::Panicked)
    }

    /// Whether [`VmEvent::Reset`] is due.
    pub fn was_reset(&self) -> bool {
        self.reset == Some(Reset::Done)
    }

    /// Fails if any work but the `tolerated` is in progress.
    pub fn check_idle(&self, tolerated: &[Busy]) -> Result {
        let all = [
            (
                Busy::Resetting,
                self.reset.is_some(),
                "a reset waits for a write that a disk has yet to finish; try again when it is done",
            ),
            (
                Busy::Held,
                self.held,
                "a sweep is moving the guest's memory; try again in a moment",
            ),
            (
                Busy::Saving,
                self.saving.is_some(),
                "a snapshot or a dump is being written; try again when it is done",
            ),
        ];
        let found = all
            .into_iter()
            .find(|(busy, is_so, _)| *is_so && !tolerated.contains(busy));
        found.map_or(Ok(()), |(.., why)| Err(why.into()))
    }

    pub fn check_resumable(&self) -> Result {
        self.check_idle(&[Busy::Held])?;
        Err(match self {
            _ if self.debugged => "gdb has stopped the guest; continue or detach there".into(),
            _ if self.guest_has_ended() => {
                "the guest has ended and cannot go on; reset the VM first (system_reset)".into()
            }
            _ => return Ok(()),
        })
    }
}
