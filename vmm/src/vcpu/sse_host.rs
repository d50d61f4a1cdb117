//! What the SSE model needs of the VM: to kick a vCPU, and to tell what became of an event.

use std::ops::DerefMut;
use std::sync::{Arc, Mutex};

use vsbi::sse::{Host, Notice};

use super::hsm_sync::HsmSync;
use super::kick::Kicker;
use super::requests::Request;
use crate::events::Observers;
use crate::sys::sync::lock;

pub struct SseHost {
    kickers: Vec<Arc<Kicker>>,
    pub(super) hsm_sync: HsmSync,
    observers: Arc<Observers>,
}

impl SseHost {
    pub fn new(kickers: Vec<Arc<Kicker>>, observers: Arc<Observers>) -> Self {
        Self {
            hsm_sync: HsmSync::new(kickers.len()),
            kickers,
            observers,
        }
    }
}

impl Host for SseHost {
    type Lock<T> = Lock<T>;

    fn kick(&self, hart: usize) {
        self.kickers[hart].kick(Request::Event);
    }

    fn observe(&self, notice: Notice) {
        self.observers.notify(notice);
    }

    fn refresh(&self, caller: usize, other: usize) {
        self.hsm_sync
            .ask(caller, other, || self.kickers[other].kick(Request::HsmSync));
    }
}

pub struct Lock<T>(Mutex<T>);

impl<T> vsbi::sse::Lock<T> for Lock<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    fn lock(&self) -> impl DerefMut<Target = T> {
        lock(&self.0)
    }
}
