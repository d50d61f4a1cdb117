//! KVM's part of a VM, from power-on to reset. KVM cannot reset a vCPU, so a reboot makes a new
//! one of these over the same memory.

use std::sync::{Arc, Mutex};

use kvm_ioctls::{IoEventAddress, Kvm, VmFd};

use super::hart::presence::Marker;
use super::kvm::{self, Acks, Aia, Doing, ExternalInterrupt, RegId, Vcpu, extensions};
use super::ram::Ram;
use crate::boot::{Loaded, Platform};
use crate::devices::{Devices, Interrupts};
use crate::sync::lock;
use crate::{layout, log};

pub struct Instance {
    pub vm: VmFd,
    pub aia: Option<Aia>,
    pub platform: Platform,
    pub marker: Marker,
    pub has_kvm_pmu: bool,
    /// A started hart would find `scounteren` zeroed, and Linux would not set it.
    pub starts_lose_scounteren: bool,
    external: Vec<ExternalInterrupt>,
    acks: Mutex<Option<Acks>>,
}

impl Instance {
    /// `hidden` names the extensions that KVM is to keep from the guest, or `aia` for its controller.
    /// With `watch_starts`, the guest gets our PLIC if only that would tell us of a hart's start in
    /// time to mend `scounteren`.
    pub fn new(
        kvm: &Kvm,
        ram: &Ram,
        harts: usize,
        hidden: &[&str],
        watch_starts: bool,
    ) -> Result<(Self, Vec<Vcpu>), kvm::Error> {
        let vm = kvm::create_vm(kvm)?;
        // SAFETY: RAM is never unmapped, and we access it only as guest memory.
        unsafe { kvm::map_memory(&vm, 0, layout::RAM_BASE, ram.host_address(), ram.bytes) }?;
        let vcpus = (0..harts)
            .map(|hart| Vcpu::new(&vm, hart))
            .collect::<Result<Vec<_>, _>>()?;
        for vcpu in &vcpus {
            hidden
                .iter()
                .filter(|&&name| name != "aia")
                .try_for_each(|name| extensions::disable(vcpu, name))?;
        }

        let isa = extensions::isa(&vcpus[0])?;
        let has_kvm_pmu = extensions::offers_pmu(&vcpus[0]);
        // Linux's driver for that PMU sets the CSR.
        let starts_lose_scounteren = harts > 1 && vcpus[0].zeroes_scounteren && !has_kvm_pmu;
        let wants_plic = hidden.contains(&"aia") || watch_starts && starts_lose_scounteren;
        let aia = (isa.contains(&"ssaia") && !wants_plic && Aia::is_offered(&vm, harts))
            .then(|| Aia::new(&vm, harts))
            .transpose()?;
        let marker = match aia {
            _ if harts == 1 => Marker::Needless,
            Some(_) => Marker::UnusedCsr,
            None => Marker::StealTimePage,
        };
        if marker == Marker::StealTimePage {
            map_spare_page(&vm, ram)?;
        }
        for vcpu in &vcpus {
            extensions::enable_defaults(vcpu);
            marker.place(vcpu)?;
        }
        let platform = describe(&vcpus[0], harts, isa, aia.as_ref())?;
        let external = vcpus.iter().map(Vcpu::external_interrupt).collect();
        Ok((
            Self {
                vm,
                aia,
                platform,
                marker,
                has_kvm_pmu,
                starts_lose_scounteren,
                external,
                acks: Mutex::default(),
            },
            vcpus,
        ))
    }

    /// Makes sure that the guest can reach [`layout::MARKER_PAGE`].
    pub fn show_spare_page(&self, ram: &Ram) -> Result<(), kvm::Error> {
        match self.marker {
            Marker::StealTimePage => Ok(()),
            Marker::UnusedCsr | Marker::Needless => map_spare_page(&self.vm, ram),
        }
    }

    /// Lets the guest notify the devices without an exit.
    pub fn connect(&self, devices: &Devices) -> Result<(), kvm::Error> {
        // The last device, entropy, is in every VM and seldom used, so it is not worth the set-up.
        let busy_slots = devices.virtio_slots() - 1;
        if self.aia.is_some() && busy_slots > 0 {
            *lock(&self.acks) = Some(Acks::new(&self.vm, &self.external[0], busy_slots)?);
        }
        devices
            .doorbells()
            .into_iter()
            .try_for_each(|(address, value, event)| {
                self.vm
                    .register_ioevent(event, &IoEventAddress::Mmio(address), value)
                    .doing("connect a device")
            })
    }
}

fn map_spare_page(vm: &VmFd, ram: &Ram) -> Result<(), kvm::Error> {
    let (guest, host) = (layout::MARKER_PAGE, ram.spare_page());
    // SAFETY: the page is never unmapped, and we write it only while no hart runs.
    unsafe { kvm::map_memory(vm, 1, guest, host, layout::PAGE_SIZE) }
}

/// Points the first hart at a loaded kernel, in the state that OpenSBI would leave it in.
pub fn aim(boot_hart: &Vcpu, loaded: &Loaded) -> Result<(), kvm::Error> {
    boot_hart.open_user_access()?;
    boot_hart.set(RegId::SSTATUS, super::hart::SSTATUS_FS)?;
    boot_hart.set(RegId::PC, loaded.entry)?;
    boot_hart.set(RegId::A1, loaded.fdt)
}

fn describe(
    vcpu: &Vcpu,
    harts: usize,
    isa: Vec<&'static str>,
    aia: Option<&Aia>,
) -> Result<Platform, kvm::Error> {
    let block = |extension, reg| {
        let size = isa
            .contains(&extension)
            .then(|| vcpu.get(reg))
            .transpose()?;
        Ok(size.and_then(|size| size.try_into().ok()))
    };
    Ok(Platform {
        harts,
        mmu_type: match vcpu.get(RegId::SATP_MODE)? {
            10.. => "riscv,sv57",
            9 => "riscv,sv48",
            _ => "riscv,sv39",
        },
        timebase: vcpu.get(RegId::TIMEBASE)?,
        cbom_block: block("zicbom", RegId::CBOM_BLOCK)?,
        cboz_block: block("zicboz", RegId::CBOZ_BLOCK)?,
        cbop_block: block("zicbop", RegId::CBOP_BLOCK)?,
        imsic_ids: aia.map(Aia::identities).transpose()?,
        isa,
    })
}

/// The instance in use, which is where the devices' interrupts go.
pub struct Current(Mutex<Arc<Instance>>);

impl Current {
    pub fn new(instance: Instance) -> Self {
        Self(Mutex::new(Arc::new(instance)))
    }

    pub fn get(&self) -> Arc<Instance> {
        lock(&self.0).clone()
    }

    pub fn replace(&self, instance: Instance) {
        *lock(&self.0) = Arc::new(instance);
    }
}

impl Interrupts for Current {
    fn set_line(&self, irq: u32, level: bool) {
        let result = self
            .get()
            .vm
            .set_irq_line(irq, level)
            .doing("pass on an interrupt");
        result.unwrap_or_else(log::guest_fault);
    }

    fn take_acks(&self, irq: u32) -> u32 {
        lock(&lock(&self.0).acks)
            .as_mut()
            .map_or(0, |acks| acks.take(irq))
    }

    fn set_external(&self, hart: usize, level: bool) {
        if let Some(line) = self.get().external.get(hart) {
            line.set(level).unwrap_or_else(log::guest_fault);
        }
    }
}
