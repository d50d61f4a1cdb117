//! Saying why an event has not run.

use vsbi::sse::{Obstacle, Progress, Ticket};

use super::Machine;
use crate::events::describe;

impl Machine {
    /// Why an occurrence has not ended, unless it just has.
    pub fn why_unfinished(&self, ticket: Ticket) -> Option<String> {
        self.sync_hsm();
        Some(match self.shared.sse.progress(ticket) {
            // Its report is on the way.
            Progress::Ended => return None,
            Progress::Running(hart) => {
                let also = self
                    .explain(None)
                    .map(|(_, text)| format!(", and {text}"))
                    .unwrap_or_default();
                format!("handler still running on hart {hart}{also}")
            }
            Progress::Pending(obstacle) => {
                let reason = self
                    .explain(obstacle)
                    .map_or("its hart has not had a host CPU yet".into(), |(_, text)| {
                        text
                    });
                format!("{reason}; it stays pending")
            }
        })
    }

    /// Why a pending event does not run now, if there is a reason: a fixed word, and a clause.
    pub fn explain(&self, obstacle: Option<Obstacle>) -> Option<(&'static str, String)> {
        if obstacle.is_some() {
            obstacle.map(describe)
        } else if self.status.is_paused() {
            Some(("paused", "the VM is paused".into()))
        } else if self.shared.output_is_full() {
            let why = "the guest waits for its console or trace to be read";
            Some(("output-blocked", why.into()))
        } else if self.shared.devices.drain().is_pending() {
            let why = "the guest waits for a write that a disk has yet to finish";
            Some(("disk-blocked", why.into()))
        } else {
            None
        }
    }
}
