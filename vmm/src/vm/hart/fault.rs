//! The one fault outside RAM that a guest causes on purpose.
//!
//! Linux's kexec leaves its virtual addresses by turning paging off, and counts on the next fetch
//! to trap to a physical `stvec`. KVM fails `KVM_RUN` instead, so we take the trap for it.

use vsbi::platform::Memory;
use vsbi::platform::sstatus::{SIE, SPIE, SPP};

use super::Hart;
use crate::vm::kvm::{self, RegId};

const INSTRUCTION_ACCESS_FAULT: u64 = 1;

impl Hart {
    /// Tells whether the hart's fault was that one, and has been passed to the guest.
    pub(super) fn trap_out_of_paging(&mut self) -> Result<bool, kvm::Error> {
        let vcpu = self.registers.settled()?;
        let (pc, vector) = (vcpu.get(RegId::PC)?, vcpu.get(RegId::STVEC)? & !3);
        let unpaged = vcpu.get(RegId::SATP)? >> 60 == 0 && vcpu.get(RegId::MODE)? != 0;
        if !unpaged || pc.cast_signed() >= 0 || !self.shared.ram.contains(vector, 2) {
            return Ok(false);
        }
        let status = vcpu.get(RegId::SSTATUS)?;
        let were_on = if status & SIE != 0 { SPIE } else { 0 };
        vcpu.set(RegId::SSTATUS, status & !(SIE | SPIE) | were_on | SPP)?;
        vcpu.set(RegId::SCAUSE, INSTRUCTION_ACCESS_FAULT)?;
        vcpu.set(RegId::STVAL, pc)?;
        vcpu.set(RegId::SEPC, pc)?;
        vcpu.set(RegId::PC, vector).map(|()| true)
    }
}
