//! The one way in which a sweep ends: finished, cancelled, left by its client or failed.
//!
//! It rolls back if that is due, releases its checkpoint, and only then replies.

use vsbi::sse::Obstacle;

use super::{Stage, Sweep};
use crate::log;
use crate::qmp::exact::Swept;
use crate::vm::control::Control;
use crate::vm::control::commands::inject::describe;
use crate::vm::control::commands::{Result, value};
use crate::vm::control::jobs::Outcome;

impl Sweep {
    pub(super) fn cut_short(&mut self, why: String) {
        if let Ok(reply) = &mut self.reply {
            match &mut reply.cut_short {
                None => reply.cut_short = Some(why),
                Some(earlier) if earlier.ends_with(&why) => {}
                Some(earlier) => *earlier += &format!("; {why}"),
            }
        }
    }

    /// Ends the sweep before its time. A guest that has taken an event may have come to harm.
    fn abort(&mut self, control: &mut Control, why: String) {
        self.cut_short(why);
        let spoilt = self.trials.current.has_injected() || self.halt.is_some();
        self.end(control, spoilt);
    }

    /// Ends the trials, and holds the VM for the checkpoint's release. A guest that is `spoilt` or
    /// was paused goes back to the snapshot, unless it has been reset.
    pub(super) fn end(&mut self, control: &mut Control, spoilt: bool) {
        let obstacle = self.obstacle(control).or(self.last_miss.take());
        if let Ok(reply) = &mut self.reply {
            reply.obstacle = obstacle;
        }
        let was_paused = self.checkpoint.was_paused;
        let mut leave = || {
            control.hold()?;
            self.session.arm([]);
            was_paused.then(|| control.stop()).transpose()?;
            match (spoilt || was_paused) && self.reply.is_ok() && control.ending.is_none() {
                true => self.roll_back(control),
                false => Ok(()),
            }
        };
        if let Err(error) = leave() {
            self.cut_short(error.desc);
        }
        self.trials.abandon();
        self.enter(Stage::Releasing);
    }

    /// What keeps every hart in question from taking the event, wherever it is in its code.
    fn obstacle(&self, control: &Control) -> Option<String> {
        let harts = (0..control.machine.hart_count()).filter(|&hart| self.aim.allows(hart));
        let obstacle = |hart| (self.session.shared.sse.obstacle(self.aim.event, hart)).ok()?;
        let obstacles: Vec<_> = harts.map(obstacle).collect::<Option<_>>()?;
        let telling = (obstacles.into_iter()).min_by_key(|&each| each == Obstacle::HartStopped);
        telling.map(|obstacle| describe(obstacle).1)
    }

    /// Takes the checkpoint's release further, and replies when that is done or the VM is ending.
    pub(super) fn release(&mut self, control: &mut Control) -> Outcome {
        if control.ending.is_none() {
            let released = match self.checkpoint.release(control) {
                Ok(false) => return None,
                released => released.and_then(|_| control.release_hold()),
            };
            if let Err(error) = released {
                self.cut_short(error.desc);
            }
        }
        if let Some(report) = self.halt.take() {
            self.session.shared.reports().send(report);
        }
        let swept = std::mem::replace(&mut self.reply, Ok(Swept::default())).map(|reply| Swept {
            instructions: std::mem::take(&mut self.trials.findings),
            rollbacks: self.checkpoint.rollbacks,
            ..reply
        });
        if let (false, Ok(swept)) = (self.has_client, &swept) {
            let facts = Vec::from_iter(
                swept
                    .cut_short
                    .clone()
                    .into_iter()
                    .chain(swept.rollback_note()),
            );
            log::warn(format_args!(
                "a sweep's client has left: {}",
                facts.join("; ")
            ));
        }
        Some(swept.and_then(value))
    }

    /// A step that fails ends the sweep. One that has ended the VM replies while it still can.
    pub(super) fn after(&mut self, control: &mut Control, step: Result<()>) -> Outcome {
        if let Err(error) = step {
            self.abort(control, error.desc);
        }
        let is_last_chance = self.stage == Stage::Releasing && control.ending.is_some();
        is_last_chance.then(|| self.release(control))?
    }
}
