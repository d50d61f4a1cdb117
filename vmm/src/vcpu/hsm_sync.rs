//! Lets one hart wait until another has checked whether it is stopped.
//!
//! Only a hart's own thread can ask KVM that. It is needed rarely: when a call concerns a global
//! event that is running on, or prefers, a hart that may have stopped or started unseen.

use std::sync::{Condvar, Mutex};

use crate::sys::sync::{lock, wait_while};

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    asked: u64,
    answered: u64,
    /// It is itself waiting here, in the middle of a call, and so has not stopped.
    asking: bool,
}

#[derive(Debug)]
pub struct HsmSync {
    harts: Mutex<Vec<Entry>>,
    changed: Condvar,
}

impl HsmSync {
    pub fn new(harts: usize) -> Self {
        Self {
            harts: Mutex::new(vec![Entry::default(); harts]),
            changed: Condvar::new(),
        }
    }

    /// Waits until `other`, which `kick` alerts, has looked. Two harts may wait for each other.
    pub fn ask(&self, caller: usize, other: usize, kick: impl FnOnce()) {
        let mut harts = lock(&self.harts);
        harts[other].asked += 1;
        harts[caller].asking = true;
        let call = harts[other].asked;
        self.changed.notify_all();
        kick();
        let unanswered =
            |harts: &mut Vec<Entry>| !harts[other].asking && harts[other].answered < call;
        let mut harts = wait_while(&self.changed, harts, None, unanswered);
        harts[caller].asking = false;
    }

    /// The calls that a look beginning now will answer.
    pub(super) fn asked(&self, hart: usize) -> u64 {
        lock(&self.harts)[hart].asked
    }

    pub(super) fn answer(&self, hart: usize, asked: u64) {
        lock(&self.harts)[hart].answered = asked;
        self.changed.notify_all();
    }
}
