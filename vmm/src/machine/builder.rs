//! Putting a VM together from its configuration, and again after a reset.

use std::sync::Arc;

use kvm_ioctls::Kvm;
use vsbi::sse::Sse;

use super::irq_chip::KvmIrqChip;
use super::status::Status;
use super::{Machine, Result, cannot};
use crate::arch::layout::RAM_BASE;
use crate::boot::{BUILT_IN_GUEST, Boot, Initrd, Kernel};
use crate::config::VmConfig;
use crate::devices::{Devices, Wiring};
use crate::events::{EventQueue, Observers, Trace, VmEvent};
use crate::kvm::bridge::Bridge;
use crate::kvm::{self, KvmVcpu, KvmVm, RegId};
use crate::memory::GuestRam;
use crate::sys::{output_file, raise_descriptor_limit};
use crate::vcpu::{Shared, SseHost, Vcpu, VcpuHandle};

pub struct Built {
    pub machine: Machine,
    /// For [`Machine::start`].
    pub vcpus: Vec<KvmVcpu>,
    /// The device tree. A VM that is to be restored has none, and no kernel is loaded into it.
    pub dtb: Vec<u8>,
}

pub fn build(config: VmConfig) -> Result<Built> {
    let kernel = config.kernel.as_deref().map(Kernel::open).transpose()?;
    let boot = Boot {
        kernel: kernel.unwrap_or_else(|| Kernel::built_in(BUILT_IN_GUEST)),
        initrd: config.initrd.as_deref().map(Initrd::open).transpose()?,
        cmdline: config.cmdline.clone(),
    };
    let (kvm, harts) = (kvm::open()?, config.cpus.get());
    let most = kvm.get_max_vcpus();
    if harts > most {
        return Err(
            format!("too many vCPUs: --cpus is {harts}, and KVM allows at most {most}").into(),
        );
    }
    raise_descriptor_limit();
    let ram = GuestRam::new(RAM_BASE, config.memory).map_err(|error| {
        let mib = config.memory >> 20;
        format!("cannot reserve {mib} MiB of guest memory: {error}; lower --memory")
    })?;
    let bridge = Bridge::find();
    let (vm, vcpus) = create_vm(&kvm, &ram, &config, bridge.is_some())?;
    let irq_chip = Arc::new(KvmIrqChip::new(vm.clone()));

    let events =
        Arc::new(EventQueue::new(config.qmp.is_some()).map_err(cannot("make an eventfd"))?);
    let queue = events.clone();
    let wiring = Wiring {
        harts,
        plic: vm.aia.is_none(),
        interrupts: irq_chip.clone(),
        quit: Box::new(move || queue.send(VmEvent::Quit)),
    };
    let devices = Devices::new(&config.devices, ram.clone(), wiring)?;
    irq_chip.connect(vm, &devices)?;

    let trace = config
        .trace
        .as_deref()
        .map(output_file::append)
        .transpose()?;
    let observers = Arc::new(Observers::new(events.clone(), trace.map(Trace::new)));
    let handles = Vec::from_iter((0..harts).map(|_| VcpuHandle::default()));
    let kickers = handles.iter().map(|handle| handle.kicker.clone()).collect();
    let shared = Arc::new(Shared {
        vcpus: handles,
        sse: Sse::new(
            SseHost::new(kickers, observers.clone()),
            harts,
            &config.events(),
        ),
        events,
        observers,
        ram,
        devices,
        bridge,
        offers_sse: !config.disables("sse"),
        offers_legacy: !config.disables("legacy"),
        offers_pmu: !config.disables("pmu"),
    });
    let machine = Machine {
        threads_paused: true,
        paused_at: config.paused.then_some(vcpus[0].get(RegId::TIME)?),
        config,
        shared,
        boot,
        backing: None,
        resume_first: Vec::new(),
        has_checkpoint: false,
        patches: None,
        notify: Box::new(drop),
        kvm,
        irq_chip,
        status: Status::new(),
    };
    machine.mark_stopped_harts();
    let dtb = match machine.config.restore {
        Some(_) => Vec::new(),
        None => machine.load_kernel(&vcpus[0])?,
    };
    Ok(Built {
        machine,
        vcpus,
        dtb,
    })
}

impl Machine {
    /// Resets all of a paused VM but its RAM, and perhaps loads the kernel again.
    pub fn rebuild(&mut self, loads_kernel: bool) -> Result {
        let Shared {
            sse,
            ram,
            devices,
            events,
            ..
        } = &*self.shared;
        self.code_patches().inspect(|patches| patches.remove_all());
        devices.reset();
        let (vm, vcpus) = create_vm(&self.kvm, ram, &self.config, self.shared.is_bridged())?;
        self.irq_chip.connect(vm, devices)?;
        if loads_kernel {
            self.load_kernel(&vcpus[0])?;
        }
        self.paused_at = Some(vcpus[0].get(RegId::TIME)?);
        for (index, new) in vcpus.into_iter().enumerate() {
            self.shared
                .on_vcpu(index, move |vcpu| vcpu.replace_vcpu(new));
        }
        sse.reset();
        self.mark_stopped_harts();
        // What the old vCPUs said last is no longer true of the VM.
        events.discard_halts();
        Ok(())
    }

    /// Returns the device tree.
    fn load_kernel(&self, boot_hart: &KvmVcpu) -> Result<Vec<u8>> {
        let Shared { ram, devices, .. } = &*self.shared;
        let loaded = self.boot.load(&ram.memory, &self.vm().platform, devices)?;
        boot_hart.setup_boot_regs(loaded.entry, loaded.fdt)?;
        Ok(loaded.dtb)
    }

    fn mark_stopped_harts(&self) {
        for hart in 0..self.hart_count() {
            self.shared
                .sse
                .set_stopped(hart, Vcpu::starts_stopped(hart));
        }
    }
}

fn create_vm(
    kvm: &Kvm,
    ram: &GuestRam,
    config: &VmConfig,
    is_bridged: bool,
) -> Result<(Arc<KvmVm>, Vec<KvmVcpu>)> {
    // SSE is ours, and KVM knows nothing of it.
    let hidden: Vec<_> = (config.disable_ext.iter().map(String::as_str))
        .filter(|&name| name != "sse")
        .map(|name| if name == "kvm-pmu" { "pmu" } else { name })
        // The built-in guest counts through the alias, and this lets it be saved.
        .chain(config.runs_built_in().then_some("pmu"))
        .collect();
    // A restored guest keeps its interrupt controller, and the built-in one needs no `scounteren`.
    let watch_starts = !is_bridged && config.restore.is_none() && !config.runs_built_in();
    let (vm, vcpus) = KvmVm::new(kvm, ram, config.cpus.get(), &hidden, watch_starts)?;
    Ok((Arc::new(vm), vcpus))
}
