//! Starting, pausing and resuming the vCPUs' threads and the devices. `lifecycle.rs` decides when.

use std::sync::Arc;
use std::time::Duration;

use super::{Machine, Result, cannot};
use crate::events::VmEvent;
use crate::kvm::{KvmVcpu, RegId};
use crate::sys::{flush_icache, log, signals};
use crate::vcpu::Vcpu;

/// A vCPU's thread has shallow calls, and there may be a thousand of them.
const VCPU_STACK: usize = 256 << 10;
/// For a hart that is told of a new generation ID. It may be hung with its interrupts off, or need
/// a lock that another hart holds.
const GENERATION_TIMEOUT: Duration = Duration::from_secs(1);

impl Machine {
    /// Gives each vCPU its thread. The VM is paused.
    pub fn start(&mut self, vcpus: Vec<KvmVcpu>) -> Result {
        signals::install_handlers().map_err(cannot("catch signals"))?;
        for (_, output) in self.shared.outputs() {
            let shared = Arc::downgrade(&self.shared);
            output.on_room(Box::new(move || {
                shared.upgrade().iter().for_each(|it| it.unpark_all())
            }));
        }
        let (devices, events) = (&self.shared.devices, self.shared.events.clone());
        devices
            .drain()
            .on_done(move || events.send(VmEvent::Drained));
        devices.pause();
        devices.start();
        for (index, vcpu) in vcpus.into_iter().enumerate() {
            let shared = self.shared.clone();
            let thread = std::thread::Builder::new().name(format!("hart {index}"));
            let thread = thread
                .stack_size(VCPU_STACK)
                .spawn(move || Vcpu::run(index, shared, vcpu));
            thread.map_err(cannot("start a thread for every hart"))?;
        }
        Ok(())
    }

    /// The guest's time, which stands still while the VM is paused.
    pub fn paused_time(&self) -> u64 {
        self.paused_at.unwrap_or_default()
    }

    /// For a paused VM.
    pub fn set_time(&mut self, time: u64) -> Result {
        self.paused_at = Some(time);
        Ok(self
            .shared
            .on_vcpu(0, move |vcpu| vcpu.set_register(RegId::TIME, time))?)
    }

    pub(super) fn pause_threads(&mut self) -> Result {
        self.threads_paused = true;
        self.shared.on_all(Vcpu::pause);
        self.shared.devices.pause();
        self.paused_at = Some(self.shared.on_vcpu(0, |vcpu| vcpu.register(RegId::TIME))?);
        Ok(())
    }

    pub(super) fn resume_threads(&mut self) -> Result {
        self.paused_at.map(|time| self.set_time(time)).transpose()?;
        self.threads_paused = false;
        // A boot, a restore or a roll-back may have written code, and a guest's entry has no fence.
        flush_icache();
        self.shared.devices.resume();

        // The interrupt for a new generation ID goes to one hart, and any other would go on with the
        // old random numbers meanwhile. So that hart resumes alone, until its handler has finished.
        let first = std::mem::take(&mut self.resume_first);
        let (first, rest): (Vec<_>, Vec<_>) =
            (0..self.hart_count()).partition(|hart| first.contains(hart));
        let post = |&hart: &usize| drop(self.shared.vcpus[hart].post(Vcpu::resume));
        first.iter().for_each(post);
        if let ([hart, ..], [_, ..]) = (&first[..], &rest[..])
            && !self
                .shared
                .devices
                .vmgenid()
                .wait_for_driver(GENERATION_TIMEOUT)
        {
            log::warn(format_args!(
                "hart {hart} has not taken the new generation ID within {GENERATION_TIMEOUT:?}; until \
                 it does, the guest's random bytes are those of the snapshot's other clones"
            ));
        }
        rest.iter().for_each(post);
        Ok(())
    }

    /// Stops the guest for good, and writes out what the guest has printed. `timeout` bounds the wait for a
    /// reader that takes nothing. Tells whether everything was written.
    pub fn shut_down(&self, timeout: Option<Duration>) -> bool {
        self.shared.on_all(Vcpu::pause);
        self.shared.devices.pause();
        self.shared.outputs().fold(true, |whole, (name, output)| {
            let warn = |error| log::warn(format_args!("the {name} output is incomplete: {error}"));
            output.finish(timeout).map_err(warn).is_ok() && whole
        })
    }
}
