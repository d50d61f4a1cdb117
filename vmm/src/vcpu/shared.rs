//! What the vCPUs and the main thread share.

use std::sync::Arc;

use vsbi::abi::sse::EventId;
use vsbi::sse::Sse;

use super::Vcpu;
use super::handle::{Reply, VcpuHandle};
use super::sse_host::SseHost;
use crate::devices::Devices;
use crate::events::{EventQueue, Observers, Trace};
use crate::kvm::bridge::Bridge;
use crate::memory::{GuestRam, lease};
use crate::sys::output::Output;

pub struct Shared {
    pub vcpus: Vec<VcpuHandle>,
    pub sse: Sse<SseHost>,
    pub events: Arc<EventQueue>,
    pub observers: Arc<Observers>,
    pub ram: GuestRam,
    pub devices: Devices,
    pub offers_sse: bool,
    pub offers_pmu: bool,
    pub offers_legacy: bool,
    /// Held for the life of the VM, if the bridge was installed at its start.
    pub bridge: Option<Bridge>,
}

impl Shared {
    pub fn is_bridged(&self) -> bool {
        self.bridge.is_some()
    }

    /// Runs `work` on a vCPU's own thread, and waits for it.
    pub fn on_vcpu<T: Send + 'static>(
        &self,
        hart: usize,
        work: impl FnOnce(&mut Vcpu) -> T + Send + 'static,
    ) -> T {
        self.vcpus[hart].post(work).wait()
    }

    /// The same on every vCPU at once. The results come in hart order.
    pub fn on_all<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Vcpu) -> T + Send + Clone + 'static,
    ) -> Vec<T> {
        let replies = Vec::from_iter(self.vcpus.iter().map(|vcpu| vcpu.post(work.clone())));
        replies.into_iter().map(Reply::wait).collect()
    }

    pub fn try_on_all<T: Send + 'static, E: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Vcpu) -> Result<T, E> + Send + Clone + 'static,
    ) -> Result<Vec<T>, E> {
        self.on_all(work).into_iter().collect()
    }

    /// Call it when the VM may no longer be [backed up](Shared::is_backed_up).
    pub fn unpark_all(&self) {
        self.vcpus.iter().for_each(|vcpu| vcpu.kicker.unpark());
    }

    pub fn trace(&self) -> Option<&Trace> {
        self.observers.trace.as_ref()
    }

    pub fn check_hart(&self, hart: usize) -> Result<(), String> {
        match self.vcpus.len() - 1 {
            last if hart <= last => Ok(()),
            last => Err(format!(
                "there is no hart {hart}: this VM has harts 0 to {last}"
            )),
        }
    }

    /// Whether the host can raise `event` on `hart`, and if not, why.
    pub fn check_target(&self, event: EventId, hart: usize) -> Result<(), String> {
        self.check_hart(hart)?;
        Err(match self.sse.obstacle(event, hart) {
            _ if !self.offers_sse => "this VM runs with --disable-ext sse".to_owned(),
            Err(_) => format!(
                "this VM does not offer the event {event}; query-sse lists those that it does"
            ),
            Ok(_) => return Ok(()),
        })
    }

    /// Where the guest can cause bytes to be written, by name.
    pub fn outputs(&self) -> impl Iterator<Item = (&'static str, &Output)> {
        let trace = self.trace().map(|trace| ("trace", &trace.output));
        [("console", self.devices.console())]
            .into_iter()
            .chain(trace)
    }

    /// Whether harts must wait for a slow reader, so that no byte is lost.
    pub fn output_is_full(&self) -> bool {
        self.devices.console().is_full() || self.trace().is_some_and(|trace| trace.output.is_full())
    }

    /// Whether harts must wait: for a reader or the main thread, so that no queue grows on; for a
    /// disk that still reads guest memory after a reset; or until RAM has left its snapshot file.
    pub fn is_backed_up(&self) -> bool {
        self.output_is_full()
            || self.events.is_full()
            || self.devices.drain().is_pending()
            || lease::is_wanted()
    }
}
