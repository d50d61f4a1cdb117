//! Keeps the deadline of a guest that sets its timer by SBI call, on a host with Sstc.
//!
//! KVM writes that deadline to the CSR, and copies it to its own state only at the guest's next
//! exit. If the thread leaves `KVM_RUN` or its CPU before then, the old deadline comes back.

use vsbi::platform::{Reg, Registers as _};

use super::Hart;
use super::sbi::{SET_TIMER, TIME};
use crate::instruction::Instruction;
use crate::vm::kvm::{self, RegId, Vcpu, extensions};

pub(super) fn can_be_lost(vcpu: &Vcpu) -> bool {
    extensions::host_has_sstc(vcpu) && extensions::offers_sbi_timer(vcpu)
}

impl Hart {
    /// The bridge has brought us a `set_timer` call, which KVM has served.
    pub(super) fn note_set_timer(&mut self, deadline: u64) -> Result<(), kvm::Error> {
        self.registers.vcpu().set(RegId::TIMER_COMPARE, deadline)
    }

    /// Without the bridge, call this when a signal has ended the run. If the hart stands right
    /// behind a `set_timer`, the deadline is gone, as the call's result has replaced it in `a0`.
    /// The timer is then made due: a kernel answers an early interrupt by setting it again.
    pub(super) fn rescue_timer(&mut self) -> Result<(), kvm::Error> {
        if self.sampler_sees_no_ecall()
            || self.registers.get(Reg::A7) != TIME
            || self.registers.get(Reg::A6) != SET_TIMER
            || self.registers.get(Reg::Mode) == 0
        {
            return Ok(());
        }
        let pc = self.registers.get(Reg::Pc);
        let satp = self.registers.vcpu().get(RegId::SATP)?;
        match self.instruction_before(pc, satp).map(Instruction) {
            Some(Instruction::ECALL) => self.note_set_timer(0),
            _ => Ok(()),
        }
    }
}
