//! KVM's interrupt controller: an APLIC that sends messages to one IMSIC per hart.

use kvm_bindings::{kvm_create_device, kvm_device_attr, kvm_device_type_KVM_DEV_TYPE_RISCV_AIA};
use kvm_ioctls::{Cap, DeviceFd, VmFd};
use vsbi::abi::low_word;

use super::abi::*;
use super::{Context, Error, release};
use crate::arch::layout;

#[derive(Debug)]
pub struct Aia {
    device: DeviceFd,
}

impl Aia {
    /// KVM's bus holds 1,000 devices, and the APLIC and each hart's IMSIC are one each.
    pub fn is_offered(vm: &VmFd, harts: usize) -> bool {
        harts < 1000 && vm.check_extension(Cap::Irqchip)
    }

    /// Call it after the vCPUs are made and before one runs. Where it can be trusted with them, KVM
    /// uses the hardware's guest interrupt files while they last, and emulates the rest.
    pub fn new(vm: &VmFd, harts: usize) -> Result<Self, Error> {
        let mut request = kvm_create_device {
            type_: kvm_device_type_KVM_DEV_TYPE_RISCV_AIA,
            ..Default::default()
        };
        let device = vm.create_device(&mut request);
        let device = device.context("create its interrupt controller")?;
        let aia = Self { device };
        let configure = |name: u32, value: u32| {
            aia.set(KVM_DEV_RISCV_AIA_GRP_CONFIG, name.into(), value.into())
        };
        if !Self::wakes_on_guest_files() {
            configure(KVM_DEV_RISCV_AIA_CONFIG_MODE, KVM_DEV_RISCV_AIA_MODE_EMUL)?;
        }
        configure(KVM_DEV_RISCV_AIA_CONFIG_SRCS, layout::IRQ_SOURCES)?;
        let hart_bits = harts.next_power_of_two().ilog2();
        configure(KVM_DEV_RISCV_AIA_CONFIG_HART_BITS, hart_bits)?;
        // Address 0 is the APLIC's, and each hart's IMSIC follows.
        let imsics = (0..harts as u64).map(|hart| layout::IMSIC_BASE + hart * layout::PAGE_SIZE);
        for (index, address) in (0..).zip([layout::APLIC_BASE].into_iter().chain(imsics)) {
            aia.set(KVM_DEV_RISCV_AIA_GRP_ADDR, index, address)?;
        }
        let init = KVM_DEV_RISCV_AIA_CTRL_INIT.into();
        aia.set(KVM_DEV_RISCV_AIA_GRP_CTRL, init, 0)?;
        Ok(aia)
    }

    /// Before Linux 6.16, KVM looks for a guest file's interrupt only on the CPU that the vCPU's
    /// thread is on. A hart that wakes on another CPU then goes back to sleep, and its guest stalls.
    pub fn wakes_on_guest_files() -> bool {
        release::is_at_least(6, 16)
    }

    /// How many interrupt identities each IMSIC has.
    pub fn identities(&self) -> Result<u32, Error> {
        self.configured(KVM_DEV_RISCV_AIA_CONFIG_IDS)
    }

    /// Whether harts get the hardware's guest interrupt files, rather than emulated ones.
    pub fn is_accelerated(&self) -> Result<bool, Error> {
        Ok(self.configured(KVM_DEV_RISCV_AIA_CONFIG_MODE)? != KVM_DEV_RISCV_AIA_MODE_EMUL)
    }

    fn configured(&self, name: u32) -> Result<u32, Error> {
        self.get(KVM_DEV_RISCV_AIA_GRP_CONFIG, name.into())
            .map(low_word)
    }

    /// An attribute has 32 or 64 bits, and the host is little-endian, so a `u64` holds either.
    pub(super) fn get(&self, group: u32, attr: u64) -> Result<u64, Error> {
        let mut value = 0;
        let addr = &raw mut value as u64;
        let mut attribute = kvm_device_attr {
            flags: 0,
            group,
            attr,
            addr,
        };
        // SAFETY: no attribute is wider than `value`.
        unsafe { self.device.get_device_attr(&mut attribute) }
            .context("describe its interrupt controller")?;
        Ok(value)
    }

    pub(super) fn set(&self, group: u32, attr: u64, value: u64) -> Result<(), Error> {
        let attribute = kvm_device_attr {
            flags: 0,
            group,
            attr,
            addr: &raw const value as u64,
        };
        self.device
            .set_device_attr(&attribute)
            .context("set up its interrupt controller")
    }
}
