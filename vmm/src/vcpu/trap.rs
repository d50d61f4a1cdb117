//! Exceptions that KVM gives to us, and that we pass on to the guest.

use vsbi::platform::{Memory, sstatus};

use super::Vcpu;
use crate::kvm::{self, RegId};

/// Values of `scause`.
#[derive(Clone, Copy, Debug)]
pub enum Exception {
    InstructionAccess = 1,
    IllegalInstruction = 2,
    Breakpoint = 3,
}

impl Vcpu {
    /// Does what the hardware would have done, had the instruction at `pc` raised `exception`.
    pub fn take_trap(&mut self, exception: Exception, pc: u64) -> Result<(), kvm::Error> {
        let value = match exception {
            Exception::IllegalInstruction => 0,
            Exception::InstructionAccess | Exception::Breakpoint => pc,
        };
        let old = self.register(RegId::SSTATUS)?;
        let supervisor = self.register(RegId::MODE)? != 0;
        [
            (RegId::SSTATUS, sstatus::after_trap(old, supervisor)),
            (RegId::SEPC, pc),
            (RegId::SCAUSE, exception as u64),
            (RegId::STVAL, value),
            (RegId::MODE, 1),
            (RegId::PC, self.trap_vector()?),
        ]
        .into_iter()
        .try_for_each(|(id, value)| self.set_register(id, value))
    }

    /// Where exceptions go, in either mode of `stvec`.
    pub fn trap_vector(&mut self) -> Result<u64, kvm::Error> {
        Ok(self.register(RegId::STVEC)? & !3)
    }

    /// Passes on the one fault outside RAM that a guest causes on purpose, and tells whether the
    /// hart's was that one. Linux's kexec leaves its virtual addresses by turning paging off, and
    /// counts on the next fetch to trap to a physical `stvec`. KVM fails `KVM_RUN` instead.
    pub(super) fn trap_out_of_paging(&mut self) -> Result<bool, kvm::Error> {
        let (pc, vector) = (self.register(RegId::PC)?, self.trap_vector()?);
        let unpaged = self.register(RegId::SATP)? >> 60 == 0 && self.register(RegId::MODE)? != 0;
        let meant = unpaged && pc.cast_signed() < 0 && self.shared.ram.contains(vector, 2);
        if meant {
            self.take_trap(Exception::InstructionAccess, pc)?;
        }
        Ok(meant)
    }
}
