//! KVM's part of a VM, from power-on to reset. KVM cannot reset a vCPU, so a reboot makes a new
//! one of these over the same memory.

use std::sync::{Arc, Mutex};

use kvm_bindings::{kvm_msi, kvm_userspace_memory_region};
use kvm_ioctls::{IoEventAddress, Kvm, VcpuFd, VmFd};
use vm_memory::{GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::EventFd;
use vsbi::abi::low_word;

use super::aia::Aia;
use super::coalesced_mmio::CoalescedMmio;
use super::registers::RegId;
use super::reset_marker::ResetMarker;
use super::vcpu::KvmVcpu;
use super::{Context, Error, extensions, ioctls};
use crate::arch::Platform;
use crate::arch::layout::{MARKER_PAGE, PAGE_SIZE};
use crate::memory::GuestRam;
use crate::sys::index;
use crate::sys::sync::lock;

pub struct KvmVm {
    fd: VmFd,
    vcpus: Vec<Arc<VcpuFd>>,
    /// The memory behind each slot.
    slots: Mutex<Vec<GuestRam>>,
    pub aia: Option<Aia>,
    pub platform: Platform,
    pub has_kvm_pmu: bool,
    /// A started hart would find `scounteren` zeroed, and Linux would not set it.
    pub starts_lose_scounteren: bool,
}

impl KvmVm {
    /// `hidden` names the extensions that KVM is to keep from the guest, or `aia` for its controller.
    /// With `watch_starts`, the guest gets our PLIC if only that would tell us of a hart's start in
    /// time to mend `scounteren`.
    pub fn new(
        kvm: &Kvm,
        ram: &GuestRam,
        harts: usize,
        hidden: &[&str],
        watch_starts: bool,
    ) -> Result<(Self, Vec<KvmVcpu>), Error> {
        let fd = loop {
            match kvm.create_vm() {
                // Any signal interrupts it, even one that only stops the process.
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created.context("create a VM")?,
            }
        };
        let mut vcpus: Vec<_> = (0..harts)
            .map(|hart| KvmVcpu::new(&fd, hart))
            .collect::<Result<_, _>>()?;
        for vcpu in &vcpus {
            let mut names = hidden.iter().filter(|&&name| name != "aia");
            names.try_for_each(|name| extensions::disable(vcpu, name))?;
            extensions::enable_defaults(vcpu);
        }
        let isa = extensions::isa(&vcpus[0])?;
        let has_kvm_pmu = extensions::offers_sbi(&vcpus[0], "pmu");
        // Linux's driver for that PMU sets the CSR.
        let starts_lose_scounteren = harts > 1 && vcpus[0].zeroes_scounteren && !has_kvm_pmu;
        let wants_plic = hidden.contains(&"aia") || watch_starts && starts_lose_scounteren;
        let has_aia = isa.contains(&"ssaia") && !wants_plic && Aia::is_offered(&fd, harts);
        let aia = has_aia.then(|| Aia::new(&fd, harts)).transpose()?;
        let vm = Self {
            platform: describe(&vcpus[0], harts, isa, aia.as_ref())?,
            vcpus: vcpus.iter().map(|vcpu| vcpu.fd.clone()).collect(),
            slots: Mutex::default(),
            fd,
            aia,
            has_kvm_pmu,
            starts_lose_scounteren,
        };
        vm.map(ram)?;
        // With no other hart to start it, a hart is never reset.
        for vcpu in vcpus.iter_mut().filter(|_| harts > 1) {
            if !has_aia {
                vm.marker_page()?;
            }
            vcpu.reset_marker = Some(ResetMarker::place(vcpu, has_aia)?);
        }
        Ok((vm, vcpus))
    }

    /// Shows a region to the guest, in a memory slot of its own.
    fn map(&self, region: &GuestRam) -> Result<(), Error> {
        let mut slots = lock(&self.slots);
        let slot = kvm_userspace_memory_region {
            slot: slots.len().try_into().unwrap_or(u32::MAX),
            flags: 0,
            guest_phys_addr: region.base(),
            memory_size: region.bytes(),
            userspace_addr: region.host_address() as u64,
        };
        // SAFETY: we keep the region, and access it only as guest memory.
        unsafe { self.fd.set_user_memory_region(slot) }.context("map that much guest memory")?;
        slots.push(region.clone());
        Ok(())
    }

    /// The page at [`MARKER_PAGE`], which is mapped on first use.
    pub fn marker_page(&self) -> Result<GuestRam, Error> {
        if let Some(page) = lock(&self.slots)
            .iter()
            .find(|slot| slot.base() == MARKER_PAGE)
        {
            return Ok(page.clone());
        }
        let page = GuestMemoryMmap::from_ranges(&[(GuestAddress(MARKER_PAGE), index(PAGE_SIZE))]);
        let page = GuestRam::from(&page.map_err(std::io::Error::other).context("map a page")?);
        self.map(&page).map(|()| page)
    }

    /// Has a four-byte store of `value` to `address` signal `event`, with no exit.
    pub fn register_ioeventfd(
        &self,
        address: u64,
        value: u32,
        event: &EventFd,
    ) -> Result<(), Error> {
        (self
            .fd
            .register_ioevent(event, &IoEventAddress::Mmio(address), value))
        .context("connect a device")
    }

    /// Has KVM note four-byte stores to these addresses, with no exit.
    pub fn coalesce_mmio(&self, addresses: &[u64]) -> Result<CoalescedMmio, Error> {
        CoalescedMmio::new(&self.fd, &self.vcpus[0], addresses).context("coalesce a device's MMIO")
    }

    /// Drives an input of the APLIC.
    pub fn set_irq_line(&self, irq: u32, level: bool) -> Result<(), Error> {
        self.fd
            .set_irq_line(irq, level)
            .context("pass on an interrupt")
    }

    pub fn signal_msi(&self, address: u64, data: u32) -> Result<(), Error> {
        let (address_lo, address_hi) = (low_word(address), low_word(address >> 32));
        let msi = kvm_msi {
            address_lo,
            address_hi,
            data,
            ..Default::default()
        };
        self.fd.signal_msi(msi).map(drop).context("pass on an MSI")
    }

    /// Drives a hart's external interrupt: the one thing that other threads may do to a vCPU.
    pub fn set_external_interrupt(&self, hart: usize, level: bool) -> Result<(), Error> {
        ioctls::interrupt(&self.vcpus[hart], level).context("interrupt a hart")
    }
}

fn describe(
    vcpu: &KvmVcpu,
    harts: usize,
    isa: Vec<&'static str>,
    aia: Option<&Aia>,
) -> Result<Platform, Error> {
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
