//! Handing the events from a kernel that has crashed to the one that follows it.

use super::Sse;
use super::event::{Event, Origin};
use super::host::{Host, Lock};

impl<H: Host> Sse<H> {
    /// Masks every hart, abandons the handlers in progress, and returns every event to unused with
    /// its power-on attributes. Returns how many handlers there were.
    ///
    /// What the host raised stays pending, since a hardware error is still news to the next kernel.
    /// What the old kernel injected, or its counters raised, is dropped. Other harts may be running.
    pub fn take_over(&self) -> u64 {
        let mut abandoned = 0;
        let mut release = |event: &mut Event| {
            abandoned += u64::from(event.running_on().is_some());
            event.abandon(&self.host);
            if event.origin() != Some(Origin::Host) {
                event.drop_pending(&self.host);
            }
            event.forget_registration();
        };
        let mut globals = self.globals.lock();
        globals.iter_mut().for_each(&mut release);
        for hart in &self.harts {
            let mut local = hart.lock();
            local.events.iter_mut().for_each(&mut release);
            local.running.clear();
            local.masked = true;
        }
        abandoned
    }
}
