//! The VM generation ID: 16 random bytes that change at each restore, and an interrupt that says so.
//! Linux reseeds its random number generator from them.
//!
//! The binding has no acknowledgement, so each change is announced twice. A handler does not nest
//! within itself: once the guest reads the ID for the second time, its first handler has finished.

use std::io;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use super::bus::BusDevice;
use super::interrupt::Interrupt;
use crate::sys::index;
use crate::sys::sync::lock;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    id: [u8; 16],
    /// The guest has read the ID since its reset. No other guest expects the interrupt.
    has_driver: bool,
    /// The announcements that the guest has yet to answer with a read.
    unanswered: u8,
}

pub struct VmGenId {
    inner: Mutex<Inner>,
    answered: Condvar,
}

struct Inner {
    state: State,
    line: Interrupt,
}

impl Inner {
    fn announce(&mut self) {
        let unanswered = self.state.unanswered.into();
        self.line.follow(unanswered, unanswered);
    }
}

impl VmGenId {
    pub(super) fn new(line: Interrupt) -> io::Result<Self> {
        let state = State::default();
        let device = Self {
            inner: Mutex::new(Inner { state, line }),
            answered: Condvar::new(),
        };
        device.renew().map(|_| device)
    }

    /// Takes a new ID, which is announced as the devices resume. Tells whether a driver is there.
    pub fn renew(&self) -> io::Result<bool> {
        let state = &mut lock(&self.inner).state;
        retry_on_intr(|| getrandom(&mut state.id, GetRandomFlags::empty()))?;
        state.unanswered = if state.has_driver { 2 } else { 0 };
        Ok(state.has_driver)
    }

    /// Waits until the guest's driver has dealt with a new ID, and tells whether it has.
    pub fn wait_for_driver(&self, timeout: Duration) -> bool {
        let is_due = |inner: &mut Inner| inner.state.unanswered > 0;
        let waited = (self.answered).wait_timeout_while(lock(&self.inner), timeout, is_due);
        !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    pub(super) fn resume(&self) {
        lock(&self.inner).announce();
    }

    pub(super) fn reset(&self) {
        let mut inner = lock(&self.inner);
        (inner.state.has_driver, inner.state.unanswered) = (false, 0);
        inner.announce();
    }

    pub(super) fn save(&self) -> State {
        lock(&self.inner).state.clone()
    }

    pub(super) fn restore(&self, state: &State) {
        lock(&self.inner).state = state.clone();
    }
}

impl BusDevice for VmGenId {
    fn read(&self, offset: u64, _: usize) -> u64 {
        let mut inner = lock(&self.inner);
        if offset == 0 {
            inner.state.has_driver = true;
            inner.state.unanswered = inner.state.unanswered.saturating_sub(1);
            inner.announce();
            self.answered.notify_all();
        }
        super::load(&inner.state.id, index(offset))
    }
}
