//! The commands on the run state that need more than a call to the machine.

use serde_json::json;

use super::{Answer, done};
use crate::events::VmEvent;
use crate::machine::job::{Job, Outcome, value};
use crate::machine::{ExitReason, Machine, Result, RunState};
use crate::qmp::jobs::Audience;
use crate::qmp::schema;

pub fn status(machine: &Machine) -> schema::Status {
    let status = machine.status();
    let name = match status.state {
        RunState::Prelaunch => "prelaunch",
        RunState::Running => "running",
        RunState::Paused if status.debugged => "debug",
        RunState::Paused => "paused",
        RunState::Shutdown => "shutdown",
        RunState::Panicked => "guest-panicked",
    };
    schema::Status {
        running: status.is_running(),
        status: name.into(),
    }
}

pub fn quit(machine: &mut Machine) -> Result<Answer> {
    machine.end(ExitReason::Quit);
    done(Ok(()))
}

pub fn reset(machine: &mut Machine) -> Result<Answer> {
    machine.reset(false)?;
    Ok(Answer::Later(Box::new(AwaitReset), Audience::Nobody))
}

/// A reset may have to wait for a disk. It goes on if its client leaves.
struct AwaitReset;

impl Job for AwaitReset {
    fn on_event(&mut self, _: &mut Machine, event: &VmEvent) -> Outcome {
        matches!(event, VmEvent::Reset).then(|| value(json!({})))
    }
}
