//! Keeps the SSE and PMU models in step with a hart's stops and starts. The bridge shows us the
//! calls themselves; without it, the tracker has to find out.

use std::time::Duration;

use vsbi::platform::{Reg, Registers as _};

use super::Vcpu;
use super::hsm_tracker::{HsmState, Tracked, track};
use super::requests::Request;
use super::sbi::{HART_STOP, HSM};
use crate::arch::{SSTATUS_FS, layout};
use crate::events::VmEvent;
use crate::kvm;
use crate::sys::index;
use crate::sys::signals::Signal;
use crate::sys::timer::SignalTimer;

impl Vcpu {
    /// KVM powers on only the first hart; the guest starts the others.
    pub fn starts_stopped(hart: usize) -> bool {
        hart != 0
    }

    /// For a vCPU that is new, or has just been restored.
    pub fn assume_stopped(&mut self, stopped: bool) {
        self.hsm = if stopped {
            HsmState::Stopped
        } else {
            HsmState::Running
        };
        self.hsm_is_synced = false;
    }

    /// Whether KVM may owe the hart the reset that goes with a start.
    pub fn may_be_starting(&self) -> bool {
        matches!(self.hsm, HsmState::Starting | HsmState::Stopping)
    }

    /// Hears of a `hart_start` or `hart_stop` that KVM has just carried out.
    pub(super) fn note_hsm_call(&mut self, function: u64, hart: u64) -> Result<(), kvm::Error> {
        if function == HART_STOP {
            self.sync_hsm()?;
            // No start can have reset the hart yet, since that takes a run.
            let vcpu = self.registers.vcpu();
            vcpu.reset_marker
                .map(|marker| marker.renew(vcpu))
                .transpose()?;
            self.set_state(HsmState::Stopped);
        } else if let Some(started) = self.shared.vcpus.get(index(hart)) {
            started.kicker.kick(Request::Event);
        }
        Ok(())
    }

    /// A signal has ended the run. The bridge sends one as KVM resets a started hart.
    pub(super) fn check_for_start(&mut self) -> Result<(), kvm::Error> {
        match self.shared.is_bridged() || self.start_poll.is_some() {
            true => self.sync_hsm(),
            false => Ok(()),
        }
    }

    /// Linux sets a hart's PLIC threshold as it brings the hart up, and before it runs a program
    /// there. Without the bridge, that is the one exit by which we can mend `scounteren` in time.
    pub(super) fn note_store(&mut self, address: u64) -> Result<(), kvm::Error> {
        let is_threshold = address == layout::plic_threshold(self.index);
        match is_threshold && !self.shared.is_bridged() {
            true => self.registers.vcpu().open_user_access(),
            false => Ok(()),
        }
    }

    /// For a restored guest that has no PLIC to tell of a start, as it was saved on another host.
    pub fn poll_for_starts(&mut self) -> std::io::Result<()> {
        const PERIOD: Duration = Duration::from_millis(2);
        let timer = self.start_poll.insert(SignalTimer::new(Signal::Kick)?);
        timer.set(PERIOD, PERIOD)
    }

    /// For whoever has run the vCPU outside the loop.
    pub fn resync_hsm(&mut self) -> Result<(), kvm::Error> {
        self.hsm_is_synced = false;
        self.sync_hsm()
    }

    /// Brings the models up to date with any stop or start of this hart.
    pub(super) fn sync_hsm(&mut self) -> Result<(), kvm::Error> {
        // Another hart may start a stopped one at any time, so only "running" stays true.
        let known = std::mem::replace(&mut self.hsm_is_synced, true) || self.shared.is_bridged();
        match known && self.hsm == HsmState::Running {
            true => Ok(()),
            false => track(self),
        }
    }
}

impl Tracked for Vcpu {
    type Error = kvm::Error;

    fn state(&self) -> HsmState {
        self.hsm
    }

    fn set_state(&mut self, state: HsmState) {
        let old = std::mem::replace(&mut self.hsm, state);
        if old == state {
            return;
        }
        let (hart, stopped) = (self.index, state == HsmState::Stopped);
        if stopped {
            self.pmu.reset(&mut self.counters);
            self.shared.sse.withdraw_overflow(hart);
            self.shared.sse.stop_hart(hart);
            self.wanted.overflows = false;
            self.kvm_pmu = Default::default();
        } else {
            self.shared
                .sse
                .set_stopped(hart, state == HsmState::Stopping);
        }
        if stopped || old == HsmState::Stopped {
            self.shared
                .events
                .send_if_watched(VmEvent::Hsm { hart, stopped });
        }
    }

    fn take_reset(&mut self) -> Result<bool, kvm::Error> {
        let vcpu = self.registers.vcpu();
        match vcpu.reset_marker {
            Some(marker) if marker.is_gone(vcpu)? => marker.renew(vcpu)?,
            _ => return Ok(false),
        }
        vcpu.open_user_access()?;
        // Only the bridge stops a hart before its first instruction.
        if self.shared.is_bridged() {
            let sstatus = self.registers.get(Reg::Sstatus);
            self.registers.set(Reg::Sstatus, sstatus | SSTATUS_FS);
        }
        Ok(true)
    }

    fn names_hart_stop(&mut self) -> bool {
        self.registers.get(Reg::A7) == HSM && self.registers.get(Reg::A6) == HART_STOP
    }

    fn is_stopped(&mut self) -> Result<bool, kvm::Error> {
        self.registers.vcpu().is_stopped()
    }
}
