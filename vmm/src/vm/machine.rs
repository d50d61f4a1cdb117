//! The VM as the main thread sees it: put together, started, paused, reset and ended.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_ioctls::Kvm;
use vsbi::sse::Sse;

use super::Error;
use super::bridge::Lease;
use super::debug::{Breakpoints, flush_instruction_caches};
use super::hart::{self, Hart};
use super::instance::{self, Current, Instance};
use super::kvm::{self, RegId, Vcpu};
use super::ram::Ram;
use super::reports::{Report, Reports};
use super::shared::{Harts, Shared};
use super::state::Backing;
use super::trace::Trace;
use crate::boot::Boot;
use crate::devices::{Devices, Wiring};
use crate::options::RunOptions;
use crate::{log, output_file};

/// A hart's thread has shallow calls, and there may be a thousand of them.
const HART_STACK: usize = 256 << 10;

pub struct Machine<'a> {
    pub options: &'a RunOptions,
    pub shared: Arc<Shared>,
    pub instance: Arc<Current>,
    kvm: Kvm,
    pub boot: Boot,
    threads: Vec<JoinHandle<()>>,
    /// The guest's time at the pause, while the VM is paused.
    pub(super) paused_at: Option<u64>,
    /// The snapshot that RAM is mapped from, if any.
    pub(super) backing: Option<Backing>,
    /// The harts that are to hear of a new generation ID, at the next resume.
    pub(super) resume_first: Vec<usize>,
}

impl<'a> Machine<'a> {
    /// A VM with its kernel loaded, the vCPUs to [start](Machine::start) it with, and its device tree.
    pub fn new(options: &'a RunOptions, boot: Boot) -> Result<(Self, Vec<Vcpu>, Vec<u8>), Error> {
        let (kvm, harts) = (kvm::open()?, options.cpus.get());
        if harts > 1 {
            make_room_for(&kvm, harts)?;
        }
        let ram = Ram::new(options.memory).map_err(|error| Error::Memory(options.memory, error))?;
        let bridge = Lease::take();
        let (instance, vcpus) = new_instance(&kvm, &ram, options, bridge.is_some())?;
        let plic = instance.aia.is_none();
        let instance = Arc::new(Current::new(instance));

        let reports = Reports::new(options.qmp.is_some())
            .map_err(|error| Error::Host("make an eventfd", error))?;
        let reports = Arc::new(reports);
        let quit = Box::new({
            let reports = reports.clone();
            move || reports.send(Report::Quit)
        });
        let wiring = Wiring {
            harts,
            plic,
            interrupts: instance.clone(),
            quit,
        };
        let devices = Devices::new(&options.devices, ram.memory.clone(), wiring)?;
        instance.get().connect(&devices)?;
        let loaded = match options.restore {
            Some(_) => Vec::new(),
            None => load(&boot, &ram, &devices, &instance.get(), &vcpus)?,
        };

        let trace = options.trace.as_deref().map(output_file::append);
        let trace = trace.transpose()?.map(Trace::new);
        let offers_sse = !options.disables("sse");
        let sse = Sse::new(Harts::new(harts, reports, trace), harts, &options.events());
        let shared = Arc::new(Shared {
            breakpoints: Breakpoints::new(ram.memory.clone()),
            sse,
            ram,
            devices,
            offers_sse,
            bridge,
            offers_legacy: !options.disables("legacy"),
            offers_pmu: !options.disables("pmu"),
        });
        let machine = Self {
            options,
            shared,
            instance,
            kvm,
            boot,
            threads: Vec::new(),
            paused_at: None,
            backing: None,
            resume_first: Vec::new(),
        };
        machine.mark_stopped_harts();
        Ok((machine, vcpus, loaded))
    }

    /// Gives each vCPU its thread.
    pub fn start(&mut self, vcpus: Vec<Vcpu>) -> Result<(), Error> {
        hart::install_signal_handlers().map_err(|error| Error::Host("catch signals", error))?;
        for (_, output) in self.shared.outputs() {
            let shared = Arc::downgrade(&self.shared);
            let wake = move || {
                shared
                    .upgrade()
                    .iter()
                    .flat_map(|shared| shared.links())
                    .for_each(hart::Link::unpark)
            };
            output.on_room(Box::new(wake));
        }
        let shared = Arc::downgrade(&self.shared);
        self.shared.devices.drain().on_done(move || {
            if let Some(shared) = shared.upgrade() {
                shared.reports().send(Report::Drained);
            }
        });
        let paused = self.options.paused || self.options.restore.is_some();
        let marker = self.instance.get().marker;
        if paused {
            self.paused_at = Some(vcpus[0].get(RegId::TIME)?);
            self.shared.devices.pause();
        }
        if !paused {
            flush_instruction_caches();
        }
        // The first hart comes last, as it may ask after any of the others at once.
        for (index, vcpu) in vcpus.into_iter().enumerate().rev() {
            let shared = self.shared.clone();
            let thread = std::thread::Builder::new()
                .name(format!("hart {index}"))
                .stack_size(HART_STACK);
            let thread = thread.spawn(move || Hart::main(index, shared, vcpu, marker, paused));
            self.threads
                .push(thread.map_err(|error| Error::Host("start a thread for every hart", error))?);
        }
        Ok(())
    }

    pub fn hart_count(&self) -> usize {
        self.shared.links().len()
    }

    /// Has every hart tell the SSE model whether it is stopped.
    pub fn refresh(&self) {
        self.shared.on_all(|_| ());
    }

    /// Stops the harts, the devices and the guest's clock.
    pub fn pause(&mut self) -> Result<(), Error> {
        if self.paused_at.is_none() {
            self.shared.on_all(Hart::pause);
            self.shared.devices.pause();
            self.paused_at = Some(
                self.shared
                    .on_hart(0, |hart| hart.registers.settled()?.get(RegId::TIME))?,
            );
        }
        Ok(())
    }

    pub fn resume(&mut self) -> Result<(), Error> {
        if let Some(time) = self.paused_at.take() {
            self.shared.on_hart(0, move |hart| {
                hart.registers.settled()?.set(RegId::TIME, time)
            })?;
            // A reboot, a restore or a roll-back may have written code, and a guest's entry has no fence.
            flush_instruction_caches();
            self.shared.devices.resume();
            self.resume_harts();
        }
        Ok(())
    }

    /// The first half of a reset. Tells whether the second can follow; if not, [`Report::Drained`]
    /// will come.
    pub fn reset_devices(&mut self) -> Result<bool, Error> {
        self.pause()?;
        self.shared.devices.reset();
        Ok(!self.shared.devices.drain().is_pending())
    }

    /// Returns the VM to power-on, and leaves it paused. Call [`Machine::reset_devices`] first.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.rebuild(|machine, instance, vcpus| {
            let Shared { ram, devices, .. } = &*machine.shared;
            load(&machine.boot, ram, devices, instance, vcpus).map(drop)
        })
    }

    /// Resets all but RAM. `prepare` gets the new instance before its harts do.
    pub(super) fn rebuild(
        &mut self,
        prepare: impl FnOnce(&Self, &Instance, &[Vcpu]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.pause()?;
        let Shared {
            sse, ram, devices, ..
        } = &*self.shared;
        self.shared.breakpoints.lift_all();
        devices.reset();
        let (instance, vcpus) =
            new_instance(&self.kvm, ram, self.options, self.shared.is_bridged())?;
        instance.connect(devices)?;
        prepare(self, &instance, &vcpus)?;
        self.paused_at = Some(vcpus[0].get(RegId::TIME)?);
        let marker = instance.marker;
        self.instance.replace(instance);
        for (index, vcpu) in vcpus.into_iter().enumerate() {
            self.shared
                .on_hart(index, move |hart| hart.replace_vcpu(vcpu, marker));
        }
        sse.reset();
        self.mark_stopped_harts();
        Ok(())
    }

    fn mark_stopped_harts(&self) {
        (0..self.hart_count()).for_each(|hart| {
            self.shared
                .sse
                .set_stopped(hart, Hart::starts_stopped(hart))
        });
    }

    /// Ends the harts, and writes out what the guest has printed. `patience` bounds the wait for a
    /// reader that takes nothing. Tells whether everything was written.
    pub fn end(mut self, patience: Option<Duration>) -> bool {
        // A hart that is still running may be waiting for another, so none ends before all pause.
        if self.hart_count() > 1 {
            self.shared.on_all(Hart::pause);
        }
        self.shared
            .links()
            .iter()
            .for_each(|link| drop(link.post(Hart::end)));
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
        self.shared.devices.pause();
        self.shared.outputs().fold(true, |whole, (name, output)| {
            let result = output.finish(patience);
            whole
                & result
                    .inspect_err(|error| {
                        log::warn(format_args!("the {name} output is incomplete: {error}"))
                    })
                    .is_ok()
        })
    }
}

fn new_instance(
    kvm: &Kvm,
    ram: &Ram,
    options: &RunOptions,
    is_bridged: bool,
) -> Result<(Instance, Vec<Vcpu>), kvm::Error> {
    // SSE is ours, and KVM knows nothing of it.
    let hidden: Vec<_> = options
        .disable_ext
        .iter()
        .map(String::as_str)
        .filter(|&name| name != "sse")
        .map(|name| if name == "kvm-pmu" { "pmu" } else { name })
        // The built-in guest counts through the alias, and this lets it be saved.
        .chain(options.runs_built_in().then_some("pmu"))
        .collect();
    // A restored guest keeps its interrupt controller, and the built-in one needs no `scounteren`.
    let watch_starts = !is_bridged && options.restore.is_none() && !options.runs_built_in();
    Instance::new(kvm, ram, options.cpus.get(), &hidden, watch_starts)
}

/// Loads the kernel into a new instance, and returns the device tree.
fn load(
    boot: &Boot,
    ram: &Ram,
    devices: &Devices,
    instance: &Instance,
    vcpus: &[Vcpu],
) -> Result<Vec<u8>, Error> {
    let loaded = boot.load(&ram.memory, &instance.platform, devices)?;
    instance::aim(&vcpus[0], &loaded)?;
    Ok(loaded.dtb)
}

/// Checks the number of harts against KVM's limit. Each takes a descriptor, two during a reboot and
/// more for its counters, so the soft limit on those is lifted.
fn make_room_for(kvm: &Kvm, harts: usize) -> Result<(), Error> {
    let most = kvm.get_max_vcpus();
    if harts > most {
        return Err(Error::TooManyHarts { asked: harts, most });
    }
    lift_descriptor_limit();
    Ok(())
}

pub(super) fn lift_descriptor_limit() {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: both calls take a pointer to a live `rlimit`. If they fail, the old limit stands.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}
