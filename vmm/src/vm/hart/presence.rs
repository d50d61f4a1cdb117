//! Finding out that a hart has stopped or started, which KVM does without telling us.
//!
//! Two facts make up for that. Starting a hart resets its registers, so a marker that we left in
//! one is gone. And from its `hart_stop` until that reset, a hart's `a7` and `a6` still name the
//! call, which spares us asking for its state on every event.
//!
//! The bridge shows us the calls themselves. With it, a running hart needs no checking at all.

use std::time::Duration;

use kvm_bindings::KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_STA;
use vsbi::platform::{Reg, Registers as _};

use super::debug::SSTATUS_FS;
use super::sbi::{HART_STOP, HSM};
use super::signals::KICK;
use super::{Hart, SignalTimer};
use crate::doorbell::Reason;
use crate::layout;
use crate::vm::kvm::{self, RegId, Vcpu};
use crate::vm::reports::Report;

/// A register that a reset clears and that the guest does not use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// The upper half of an AIA register, which KVM keeps although only RV32 has it.
    UnusedCsr,
    /// Where KVM reports steal time: at [`layout::MARKER_PAGE`], which must be mapped.
    StealTimePage,
    /// With no other hart to start it, a hart is never reset.
    Needless,
}

impl Marker {
    /// Marks a vCPU that has not run yet.
    pub fn place(self, vcpu: &Vcpu) -> Result<(), kvm::Error> {
        if self == Self::StealTimePage {
            // A guest that set a page of its own would overwrite the marker. From Linux 6.17 the
            // register goes away with the extension, and we have to take that risk.
            let extension = RegId::sbi_extension(KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_STA);
            if vcpu.set(extension, 0).is_ok() && vcpu.get(self.register()).is_err() {
                vcpu.set(extension, 1)?;
            }
            return self.renew(vcpu).map_err(|_| kvm::Error::TooOld);
        }
        self.renew(vcpu)
    }

    fn register(self) -> RegId {
        match self {
            Self::UnusedCsr => RegId::IPRIO1H,
            Self::StealTimePage | Self::Needless => RegId::STEAL_TIME_PAGE,
        }
    }

    fn renew(self, vcpu: &Vcpu) -> Result<(), kvm::Error> {
        match self {
            Self::Needless => Ok(()),
            _ => vcpu.set(self.register(), layout::MARKER_PAGE),
        }
    }

    fn is_gone(self, vcpu: &Vcpu) -> Result<bool, kvm::Error> {
        let after_reset = match self {
            Self::UnusedCsr => 0,
            Self::StealTimePage => u64::MAX,
            Self::Needless => return Ok(false),
        };
        Ok(vcpu.get(self.register())? == after_reset)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Running,
    /// Its registers name `hart_stop`, yet KVM calls it runnable. It is about to stop, or has been
    /// started again and not yet reset. It must enter no event, but has lost nothing so far.
    Stopping,
    Stopped,
    /// Started, and not yet reset. It is masked, so it enters nothing.
    Starting,
}

#[derive(Debug)]
pub(super) struct Presence {
    marker: Marker,
    stage: Stage,
    /// We have looked since the guest last ran.
    fresh: bool,
    /// The `sepc` that the last handler was entered with.
    entered_with: Option<u64>,
}

impl Presence {
    pub fn new(marker: Marker, hart: usize) -> Self {
        let stage = if Hart::starts_stopped(hart) {
            Stage::Stopped
        } else {
            Stage::Running
        };
        Self {
            marker,
            stage,
            fresh: false,
            entered_with: None,
        }
    }

    /// Whether KVM may owe the hart the reset that goes with a start.
    pub fn may_be_starting(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Stopping)
    }

    /// For a hart that has just been restored.
    pub fn assume(&mut self, stopped: bool) {
        self.stage = if stopped {
            Stage::Stopped
        } else {
            Stage::Running
        };
        self.expire();
    }

    pub fn expire(&mut self) {
        self.fresh = false;
    }

    pub fn note_entry(&mut self, sepc: u64) {
        self.entered_with = Some(sepc).filter(|&sepc| sepc != 0);
    }

    /// A reset zeroes `sepc`, which completing has to read anyway. So a handler that completes with
    /// the value it was given is its own marker, and saves an ioctl.
    pub fn note_completion(&mut self, sepc: u64) {
        self.fresh |= self.entered_with.take() == Some(sepc);
    }
}

impl Hart {
    /// KVM powers on only the first hart; the guest starts the others.
    pub fn starts_stopped(hart: usize) -> bool {
        hart != 0
    }

    /// Hears of a `hart_start` or `hart_stop` that KVM has just carried out.
    #[cold]
    pub(super) fn note_hsm_call(&mut self, function: u64, hart: u64) -> Result<(), kvm::Error> {
        if function == HART_STOP {
            self.look_for_stop()?;
            // No start can have reset the hart yet, since that takes a run.
            self.presence.marker.renew(self.registers.vcpu())?;
            self.move_to(Stage::Stopped);
        } else if let Some(started) = usize::try_from(hart)
            .ok()
            .and_then(|hart| self.shared.links().get(hart))
        {
            started.ring(Reason::Event);
        }
        Ok(())
    }

    /// A signal has ended the run. The bridge sends one as KVM resets a started hart.
    pub(super) fn look_for_start(&mut self) -> Result<(), kvm::Error> {
        match self.shared.is_bridged() || self.start_poll.is_some() {
            true => self.look_for_stop(),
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
        let timer = self.start_poll.insert(SignalTimer::new(KICK)?);
        timer.set(PERIOD, PERIOD)
    }

    /// Brings the SSE and PMU models up to date with any stop or start of this hart.
    #[inline(always)]
    pub(super) fn look_for_stop(&mut self) -> Result<(), kvm::Error> {
        // Another hart may start a stopped one at any time, so only "running" stays true.
        let known = std::mem::replace(&mut self.presence.fresh, true) || self.shared.is_bridged();
        if known && self.presence.stage == Stage::Running {
            return Ok(());
        }
        self.look_at_marker()
    }

    fn look_at_marker(&mut self) -> Result<(), kvm::Error> {
        let marker = self.presence.marker;
        if marker.is_gone(self.registers.vcpu())? {
            marker.renew(self.registers.vcpu())?;
            self.registers.vcpu().open_user_access()?;
            // Only the bridge stops a hart before its first instruction.
            if self.shared.is_bridged() {
                let sstatus = self.registers.get(Reg::Sstatus);
                self.registers.set(Reg::Sstatus, sstatus | SSTATUS_FS);
            }
            if self.presence.stage != Stage::Starting {
                self.move_to(Stage::Stopped);
            }
            self.move_to(Stage::Running);
        }
        let down = matches!(self.presence.stage, Stage::Stopped | Stage::Starting);
        let named =
            down || self.registers.get(Reg::A7) == HSM && self.registers.get(Reg::A6) == HART_STOP;
        let stage = match named {
            false => Stage::Running,
            true if self.registers.vcpu().is_stopped()? => Stage::Stopped,
            true if down => Stage::Starting,
            true => Stage::Stopping,
        };
        self.move_to(stage);
        Ok(())
    }

    fn move_to(&mut self, stage: Stage) {
        let old = std::mem::replace(&mut self.presence.stage, stage);
        if old == stage {
            return;
        }
        if stage == Stage::Stopped {
            self.pmu.reset(&mut self.counters);
            self.shared.sse.withdraw_overflow(self.index);
            self.shared.sse.stop_hart(self.index);
            self.takes_overflows = false;
            self.kvm_pmu = Default::default();
        } else {
            self.shared.sse.set_stopped(
                self.index,
                matches!(stage, Stage::Stopped | Stage::Stopping),
            );
        }
        if old == Stage::Stopped || stage == Stage::Stopped {
            let (hart, stopped) = (self.index, stage == Stage::Stopped);
            self.shared
                .reports()
                .send_if_watched(Report::Hart { hart, stopped });
        }
    }
}
