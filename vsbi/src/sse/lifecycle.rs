//! What becomes of events when a hart stops or the machine resets.

use super::Sse;
use super::event::Origin;
use super::host::{Host, Lock};
use crate::abi::sse::State;

impl<H: Host> Sse<H> {
    /// Forgets what a hart had in progress when it stopped: its enabled and running local events
    /// become unused, and it is masked. A global event that was running there is free for the other
    /// harts. What the host raised stays pending. Call [`Sse::set_stopped`] when it starts again.
    pub fn stop_hart(&self, hart: usize) {
        let mut globals = self.globals.lock();
        for event in globals
            .iter_mut()
            .filter(|event| event.running_on() == Some(hart))
        {
            event.abandon(&self.host);
        }
        let mut local = self.harts[hart].lock();
        for event in local
            .events
            .iter_mut()
            .filter(|event| event.state >= State::Enabled)
        {
            event.abandon(&self.host);
            event.state = State::Unused;
            // A host may hear of the stop late. What the guest injected meanwhile met an unused
            // event, and must not haunt the hart's next life.
            if event.origin() == Some(Origin::Guest) {
                event.drop_pending(&self.host);
            }
        }
        local.running.clear();
        (local.masked, local.stopped) = (true, true);
        drop(local);
        self.route(&globals);
    }

    /// Says whether a hart is stopped, and forgets nothing. A stopped hart enters no event, and the
    /// global ones that prefer it go elsewhere.
    pub fn set_stopped(&self, hart: usize, stopped: bool) {
        let globals = self.globals.lock();
        self.harts[hart].lock().stopped = stopped;
        self.route(&globals);
    }

    /// Puts every event back as it was at power-on, and masks every hart. The counts go on, with
    /// what was pending as dropped and what was running as abandoned. No hart may be in the model.
    pub fn reset(&self) {
        let mut globals = self.globals.lock();
        globals.iter_mut().for_each(|event| event.reset(&self.host));
        for hart in &self.harts {
            let mut local = hart.lock();
            local
                .events
                .iter_mut()
                .for_each(|event| event.reset(&self.host));
            local.running.clear();
            local.masked = true;
        }
    }
}
