//! KVM's interrupt controller: an APLIC that sends messages to one IMSIC per hart.

use kvm_bindings::*;
use kvm_ioctls::{Cap, DeviceFd, VmFd};

use super::{Doing, Error};
use crate::layout;

#[derive(Debug)]
pub struct Aia {
    device: DeviceFd,
}

impl Aia {
    /// KVM's bus holds 1,000 devices, and the APLIC and each hart's IMSIC are one each.
    pub fn is_offered(vm: &VmFd, harts: usize) -> bool {
        harts < 1000 && vm.check_extension(Cap::Irqchip)
    }

    /// Call it after the vCPUs are made and before one runs. The mode is left to KVM, which uses
    /// the hardware's guest files while they last and emulates the rest.
    pub fn new(vm: &VmFd, harts: usize) -> Result<Self, Error> {
        let mut request = kvm_create_device {
            type_: kvm_device_type_KVM_DEV_TYPE_RISCV_AIA,
            ..Default::default()
        };
        let aia = Self {
            device: vm
                .create_device(&mut request)
                .doing("create its interrupt controller")?,
        };
        let configure =
            |name: u32, value: u32| aia.set(KVM_DEV_RISCV_AIA_GRP_CONFIG, name.into(), &value);
        configure(KVM_DEV_RISCV_AIA_CONFIG_SRCS, layout::IRQ_SOURCES)?;
        configure(
            KVM_DEV_RISCV_AIA_CONFIG_HART_BITS,
            harts.next_power_of_two().ilog2(),
        )?;
        aia.set(
            KVM_DEV_RISCV_AIA_GRP_ADDR,
            KVM_DEV_RISCV_AIA_ADDR_APLIC.into(),
            &layout::APLIC_BASE,
        )?;
        for hart in 0..harts as u64 {
            let address = layout::IMSIC_BASE + hart * u64::from(KVM_DEV_RISCV_IMSIC_SIZE);
            aia.set(KVM_DEV_RISCV_AIA_GRP_ADDR, 1 + hart, &address)?;
        }
        aia.set(
            KVM_DEV_RISCV_AIA_GRP_CTRL,
            KVM_DEV_RISCV_AIA_CTRL_INIT.into(),
            &0_u64,
        )?;
        Ok(aia)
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
        // SAFETY: attributes of this group are 32 bits wide.
        unsafe { self.get(KVM_DEV_RISCV_AIA_GRP_CONFIG, name.into()) }
    }

    /// # Safety
    /// `T` must be an integer as wide as the attribute.
    pub(super) unsafe fn get<T: Default>(&self, group: u32, attr: u64) -> Result<T, Error> {
        let mut value = T::default();
        let addr = &raw mut value as u64;
        let mut attribute = kvm_device_attr {
            flags: 0,
            group,
            attr,
            addr,
        };
        // SAFETY: the caller vouches for the width.
        unsafe { self.device.get_device_attr(&mut attribute) }
            .doing("describe its interrupt controller")?;
        Ok(value)
    }

    pub(super) fn set<T>(&self, group: u32, attr: u64, value: &T) -> Result<(), Error> {
        let attribute = kvm_device_attr {
            flags: 0,
            group,
            attr,
            addr: std::ptr::from_ref(value) as u64,
        };
        self.device
            .set_device_attr(&attribute)
            .doing("set up its interrupt controller")
    }
}
