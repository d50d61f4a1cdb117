//! Keeps the deadline of a guest that sets its timer by SBI call, on a host with Sstc.
//!
//! KVM writes that deadline to the CSR, and copies it to its own state only at the guest's next
//! exit. If the thread leaves `KVM_RUN` or its CPU before then, the old deadline comes back.

use vsbi::platform::{Reg, Registers as _};

use super::Vcpu;
use super::sbi::{SET_TIMER, TIME};
use crate::arch::instruction::Instruction;
use crate::kvm::{self, KvmVcpu, RegId, extensions};
use crate::sys::signals::Signal;

pub(super) fn can_be_lost(vcpu: &KvmVcpu) -> bool {
    extensions::host_has(vcpu, "sstc") && extensions::offers_sbi(vcpu, "time")
}

impl Vcpu {
    /// The bridge has brought us a `set_timer` call, which KVM has served.
    pub(super) fn note_set_timer(&mut self, deadline: u64) -> Result<(), kvm::Error> {
        self.registers.vcpu().set(RegId::TIMER_COMPARE, deadline)
    }

    /// Without the bridge, call this when a signal has ended the run. If the hart stands right
    /// behind a `set_timer`, the deadline is gone, as the call's result has replaced it in `a0`.
    /// The timer is then made due: a kernel answers an early interrupt by setting it again.
    pub(super) fn rescue_timer(&mut self) -> Result<(), kvm::Error> {
        // A sample reads the pc anyway, which mostly settles it.
        if Signal::Tick.is_pending() {
            let pc = self.registers.get(Reg::Pc);
            if !matches!(
                self.instruction_before(pc, self.last_satp),
                None | Some(Instruction::ECALL)
            ) {
                return Ok(());
            }
        }
        if self.registers.get(Reg::A7) != TIME
            || self.registers.get(Reg::A6) != SET_TIMER
            || self.registers.get(Reg::Mode) == 0
        {
            return Ok(());
        }
        let pc = self.registers.get(Reg::Pc);
        let satp = self.registers.vcpu().get(RegId::SATP)?;
        match self.instruction_before(pc, satp) {
            Some(Instruction::ECALL) => self.note_set_timer(0),
            _ => Ok(()),
        }
    }
}
