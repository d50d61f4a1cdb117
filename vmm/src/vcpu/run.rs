//! The loop around `KVM_RUN`, and in it the one point where events are delivered.

use std::mem::take;
use std::sync::Arc;

use super::kick::Kicker;
use super::requests::{Pending, Request};
use super::shared::Shared;
use super::{Hook, State, Vcpu};
use crate::events::VmEvent;
use crate::kvm::{self, KvmVcpu, RegId};
use crate::sys::signals::Signal;

impl Vcpu {
    /// The body of a vCPU's thread, which ends with the process.
    pub fn run(index: usize, shared: Arc<Shared>, vcpu: KvmVcpu) {
        let kicker = shared.vcpus[index].kicker.clone();
        kicker.attach();
        let mut vcpu = Self::new(index, shared, vcpu);
        loop {
            if let Err(error) = vcpu.run_once(&kicker) {
                vcpu.fail(&error);
            }
        }
    }

    fn run_once(&mut self, kicker: &Kicker) -> Result<(), kvm::Error> {
        // A signal that comes from here on makes KVM_RUN return at once.
        let pending = kicker.requests.take(self.registers.vcpu().immediate_exit());
        let (alarm, overflow) = (Signal::Alarm.take(), Signal::KvmOverflow.take());
        if overflow {
            self.raise_overflow();
        }
        if alarm || overflow || !pending.is_empty() {
            return self.handle_requests(pending, alarm);
        }
        if Signal::Tick.take() && self.state == State::Running {
            self.call_hook(|vcpu| &mut vcpu.on_tick)?;
        }
        if self.state != State::Running || self.debug.held || self.shared.is_backed_up() {
            std::thread::park();
            return Ok(());
        }
        if take(&mut self.delivery_due) {
            self.call_hook(|vcpu| &mut vcpu.debug.before_delivery)?;
            if !self.debug.stepping {
                self.deliver();
            }
        }
        self.hsm_is_synced = false;
        let exit = self.registers.run(self.wanted)?;
        self.handle_exit(exit)
    }

    /// Enters an event if one is ready, and tells whether it did.
    pub fn deliver(&mut self) -> bool {
        self.shared
            .sse
            .deliver(self.index, &mut self.registers)
            .is_some()
    }

    /// Requests are answered even if KVM has failed, as other threads are waiting for them.
    #[cold]
    fn handle_requests(&mut self, pending: Pending, alarm: bool) -> Result<(), kvm::Error> {
        let asked = pending
            .has(Request::HsmSync)
            .then(|| self.shared.sse.host().hsm_sync.asked(self.index));
        let result = self
            .registers
            .make_redirectable()
            .and_then(|()| self.sync_hsm());
        if let Some(asked) = asked {
            self.shared.sse.host().hsm_sync.answer(self.index, asked);
        }
        if alarm {
            self.counters.note_alarm();
            if self.pmu.poll(&mut self.counters) {
                self.raise_overflow();
            }
        }
        if pending.has(Request::Work) {
            let posted = self.shared.vcpus[self.index].take_work();
            posted.into_iter().for_each(|work| work(self));
        }
        self.delivery_due = true;
        result
    }

    #[inline]
    pub(super) fn call_hook(
        &mut self,
        slot: impl Fn(&mut Self) -> &mut Option<Hook>,
    ) -> Result<(), kvm::Error> {
        if let Some(mut hook) = slot(self).take()
            && hook(self)?
        {
            *slot(self) = Some(hook);
        }
        Ok(())
    }

    /// Halts because a call to KVM has failed. The pc comes straight from KVM: the register cache
    /// would answer a failed read with a wrong value.
    fn fail(&mut self, error: &kvm::Error) {
        let place = match self.registers.vcpu().get(RegId::PC) {
            Ok(pc) => format!("pc {pc:#x}"),
            Err(_) => "a pc that KVM does not tell".into(),
        };
        self.halt(VmEvent::Fault(format!(
            "hart {} at {place}: {error}",
            self.index
        )));
    }
}
