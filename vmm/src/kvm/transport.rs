//! The one interface through which the vCPU loop runs a guest and moves its hot registers.

use super::{Error, Exit, KvmVcpu, RegId, SbiCall};

/// The registers that an event or an SBI call involves. The first six are in the order of
/// [`vsbi::platform::Reg`].
pub const HOT_REGISTERS: [RegId; 8] = [
    RegId::PC,
    RegId::MODE,
    RegId::A6,
    RegId::A7,
    RegId::SSTATUS,
    RegId::SEPC,
    RegId::A0,
    RegId::A1,
];

/// Values for some of [`HOT_REGISTERS`], by index. Emptying it is one store.
#[derive(Debug, Default)]
pub struct RegisterSet {
    present: u32,
    values: [u64; HOT_REGISTERS.len()],
}

impl RegisterSet {
    pub fn get(&self, index: usize) -> Option<u64> {
        (self.present >> index & 1 != 0).then_some(self.values[index])
    }

    pub fn insert(&mut self, index: usize, value: u64) {
        self.present |= 1 << index;
        self.values[index] = value;
    }

    pub fn remove(&mut self, index: usize) {
        self.present &= !(1 << index);
    }

    pub fn clear(&mut self) {
        self.present = 0;
    }

    /// Writes them to KVM, with an ioctl each.
    pub fn write_to(&self, vcpu: &KvmVcpu) -> Result<(), Error> {
        let mut left = self.present;
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            vcpu.set(HOT_REGISTERS[index], self.values[index])?;
            left &= left - 1;
        }
        Ok(())
    }
}

/// What a bridge is to report, beyond the calls that it always brings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    /// Overflows of KVM's own PMU.
    pub overflows: bool,
    /// The guest's `set_timer` calls.
    pub timer: bool,
}

pub trait Transport {
    /// Writes `dirty`, runs the guest, and adds to `known` the registers that it learns for free.
    fn run(
        &mut self,
        vcpu: &mut KvmVcpu,
        dirty: &RegisterSet,
        known: &mut RegisterSet,
        wanted: Wanted,
    ) -> Result<Exit, Error>;

    /// The call of an [`Exit::Bridged`].
    fn bridged_call(&self, vcpu: &KvmVcpu) -> SbiCall {
        *vcpu.sbi_call()
    }
}

/// Stock KVM, with no bridge.
pub struct Plain;

impl Transport for Plain {
    fn run(
        &mut self,
        vcpu: &mut KvmVcpu,
        dirty: &RegisterSet,
        _: &mut RegisterSet,
        _: Wanted,
    ) -> Result<Exit, Error> {
        dirty.write_to(vcpu)?;
        vcpu.run()
    }
}
