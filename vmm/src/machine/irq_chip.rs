//! Passes the devices' interrupts to whichever KVM VM is in use.

use std::sync::{Arc, Mutex};

use crate::devices::{Devices, IrqChip};
use crate::kvm::{self, CoalescedMmio, KvmVm};
use crate::sys::log;
use crate::sys::sync::lock;

pub struct KvmIrqChip {
    vm: Mutex<Arc<KvmVm>>,
    acks: Mutex<Option<CoalescedMmio>>,
}

impl KvmIrqChip {
    pub fn new(vm: Arc<KvmVm>) -> Self {
        Self {
            vm: Mutex::new(vm),
            acks: Mutex::default(),
        }
    }

    pub fn vm(&self) -> Arc<KvmVm> {
        lock(&self.vm).clone()
    }

    /// Makes `vm` the one in use, and lets its guest notify the devices without an exit.
    pub fn connect(&self, vm: Arc<KvmVm>, devices: &Devices) -> Result<(), kvm::Error> {
        let registers = devices.ack_registers();
        let coalesces = vm.aia.is_some() && !registers.is_empty();
        *lock(&self.acks) = coalesces
            .then(|| vm.coalesce_mmio(&registers))
            .transpose()?;
        for (address, value, event) in devices.ioeventfds() {
            vm.register_ioeventfd(address, value, event)?;
        }
        *lock(&self.vm) = vm;
        Ok(())
    }
}

impl IrqChip for KvmIrqChip {
    fn set_line(&self, irq: u32, level: bool) {
        self.vm()
            .set_irq_line(irq, level)
            .unwrap_or_else(log::guest_fault);
    }

    fn set_external(&self, hart: usize, level: bool) {
        self.vm()
            .set_external_interrupt(hart, level)
            .unwrap_or_else(log::guest_fault);
    }

    fn signal_msi(&self, address: u64, data: u32) {
        self.vm()
            .signal_msi(address, data)
            .unwrap_or_else(log::guest_fault);
    }

    fn take_acks(&self, address: u64) -> u32 {
        lock(&self.acks)
            .as_mut()
            .map_or(0, |acks| acks.take(address))
    }
}
