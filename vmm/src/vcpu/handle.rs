//! Other threads' handle on a vCPU.

use std::sync::{Arc, Mutex, mpsc};

use super::Vcpu;
use super::kick::Kicker;
use super::requests::Request;
use crate::sys::sync::lock;

type Work = Box<dyn FnOnce(&mut Vcpu) + Send>;

/// What posted work will return.
pub struct Reply<T>(mpsc::Receiver<T>);

impl<T> Reply<T> {
    pub fn wait(self) -> T {
        self.0
            .recv()
            .expect("a vCPU does all posted work until the VM ends")
    }
}

#[derive(Default)]
pub struct VcpuHandle {
    pub kicker: Arc<Kicker>,
    queue: Mutex<Vec<Work>>,
}

impl VcpuHandle {
    /// Has the vCPU's thread run `work` between two of the guest's instructions, and knowing
    /// whether the hart is stopped. A vCPU never blocks for long, so neither does the reply.
    pub fn post<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Vcpu) -> T + Send + 'static,
    ) -> Reply<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        lock(&self.queue).push(Box::new(move |vcpu| drop(sender.send(work(vcpu)))));
        self.kicker.kick(Request::Work);
        Reply(receiver)
    }

    pub(super) fn take_work(&self) -> Vec<Work> {
        std::mem::take(&mut lock(&self.queue))
    }
}
