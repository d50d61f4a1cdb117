//! The one way in which a sweep ends: finished, cancelled, left by its client or failed.
//!
//! It rolls back if that is due, releases its checkpoint, and only then replies.

use vsbi::sse::Obstacle;

use super::{Stage, Sweep};
use crate::debug::schema::Swept;
use crate::events::describe;
use crate::machine::job::{Outcome, value};
use crate::machine::{Machine, Result};
use crate::sys::log;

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
    fn abort(&mut self, machine: &mut Machine, why: String) {
        self.cut_short(why);
        let spoilt = self.trials.current.has_injected() || self.halt.is_some();
        self.end(machine, spoilt);
    }

    /// Ends the trials, and holds the VM for the checkpoint's release. A guest that is `spoilt` or
    /// was paused goes back to the snapshot, unless it has been reset.
    pub(super) fn end(&mut self, machine: &mut Machine, spoilt: bool) {
        let obstacle = self.obstacle(machine).or(self.last_miss.take());
        if let Ok(reply) = &mut self.reply {
            reply.obstacle = obstacle;
        }
        let was_paused = self.was_paused;
        let mut leave = || {
            machine.set_held(true)?;
            self.session.breakpoints.set([]);
            was_paused.then(|| machine.stop()).transpose()?;
            match (spoilt || was_paused) && self.reply.is_ok() && !machine.status().is_ending() {
                true => self.roll_back(machine),
                false => Ok(()),
            }
        };
        if let Err(error) = leave() {
            self.cut_short(error.to_string());
        }
        self.trials.abandon();
        self.enter(Stage::Releasing);
    }

    /// What keeps every hart in question from taking the event, wherever it is in its code.
    fn obstacle(&self, machine: &Machine) -> Option<String> {
        let harts = (0..machine.hart_count()).filter(|&hart| self.injection.allows(hart));
        let obstacle =
            |hart| (self.session.shared.sse.obstacle(self.injection.event, hart)).ok()?;
        let obstacles: Vec<_> = harts.map(obstacle).collect::<Option<_>>()?;
        let telling = (obstacles.into_iter()).min_by_key(|&each| each == Obstacle::HartStopped);
        telling.map(|obstacle| describe(obstacle).1)
    }

    /// Takes the checkpoint's release further, and replies when that is done or the VM is ending.
    pub(super) fn release(&mut self, machine: &mut Machine) -> Outcome {
        if !machine.status().is_ending() {
            let released = match self.checkpoint.release(machine) {
                Ok(false) => return None,
                released => released.and_then(|_| machine.set_held(false)),
            };
            if let Err(error) = released {
                self.cut_short(error.to_string());
            }
        }
        if let Some(halt) = self.halt.take() {
            self.session.shared.events.send(halt);
        }
        let swept = std::mem::replace(&mut self.reply, Ok(Swept::default())).map(|reply| Swept {
            instructions: std::mem::take(&mut self.trials.findings),
            rollbacks: self.checkpoint.rollbacks,
            ..reply
        });
        if let (false, Ok(swept)) = (self.has_client, &swept) {
            let facts = swept.cut_short.clone().into_iter();
            let facts = Vec::from_iter(facts.chain(swept.rollback_note())).join("; ");
            log::warn(format_args!("a sweep's client has left: {facts}"));
        }
        Some(swept.and_then(value))
    }

    /// A step that fails ends the sweep. One that has ended the VM replies while it still can.
    pub(super) fn after(&mut self, machine: &mut Machine, step: Result<()>) -> Outcome {
        if let Err(error) = step {
            self.abort(machine, error.to_string());
        }
        let is_last_chance = self.stage == Stage::Releasing && machine.status().is_ending();
        is_last_chance.then(|| self.release(machine))?
    }
}
