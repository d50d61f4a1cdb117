//! Making a new VM into a saved one.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use vm_memory::{Bytes, GuestAddress};

use super::state::Processor;
use super::vcpu::{self, REPLAY_ADDRESS, REPLAY_CODE};
use super::{Error, Snapshot, State};
use crate::arch::layout::{RAM_BASE, VMGENID_IRQ};
use crate::config::VmConfig;
use crate::machine::{Machine, Result, cannot};
use crate::memory::backing::Backing;
use crate::memory::lease::Lease;
use crate::sys::flush_icache;
use crate::sys::progress::ProgressBar;
use crate::vcpu::{Reply, Vcpu, VcpuHandle};

/// A snapshot that is about to be restored.
pub struct Origin {
    path: PathBuf,
    snapshot: Snapshot,
    backing: Option<Backing>,
}

impl Origin {
    /// Also completes `config` to that of its VM. Call it before any thread starts.
    pub fn open(path: &Path, config: &mut VmConfig) -> Result<Self> {
        let mut open = || {
            // Before the state is read, which must belong with the memory.
            let lease = Lease::take(path);
            let snapshot = Snapshot::open(path)?;
            let vcpus = snapshot.state.harts.len();
            let backing =
                lease.and_then(|lease| Backing::lease(lease, path, &snapshot.file, vcpus));
            if config.verify {
                let mut bar = ProgressBar::new("verifying");
                snapshot.verify(&mut |done, total| {
                    bar.show(done, total);
                    Ok(())
                })?;
            }
            *config = snapshot.state.config.complete(config)?;
            Ok(Self {
                path: path.into(),
                snapshot,
                backing,
            })
        };
        open().map_err(|error| name_file(path, error))
    }

    /// For a VM that has been started, and has never run.
    pub fn restore(self, machine: &mut Machine) -> Result {
        let path = self.path.clone();
        self.restore_into(machine)
            .map_err(|error| name_file(&path, error))
    }

    fn restore_into(self, machine: &mut Machine) -> Result {
        let (shared, vm, state) = (machine.shared.clone(), machine.vm(), &self.snapshot.state);
        state.processor.check_fit(&Processor::of(&vm.platform))?;
        if !vm.has_kvm_pmu && !machine.config.disables("kvm-pmu") {
            let what = "it lacks Sscofpmf, and so the PMU that KVM gave the guest";
            return Err(Error::Unfit(what.into()).into());
        }
        let is_blind = vm.aia.is_some() && !shared.is_bridged();
        if vm.starts_lose_scounteren && is_blind && !machine.config.runs_built_in() {
            shared
                .try_on_all(Vcpu::poll_for_starts)
                .map_err(cannot("make a timer"))?;
        }
        match self.backing {
            Some(backing) => machine
                .map_backing(backing, &self.snapshot.extents)
                .map_err(Error::Io)?,
            // The checksum shows a writer that has been at work meanwhile.
            None => self
                .snapshot
                .read_memory(&mut |_, _| Ok(()), |offset, run| {
                    (shared.ram.write_slice(run, GuestAddress(RAM_BASE + offset)))
                        .map_err(io::Error::other)
                })?,
        }
        state.config.check_disks(shared.devices.disks())?;
        machine.boot.kernel.expect_used_memory();
        let state = Arc::new(self.snapshot.state);
        put_back(machine, &state)?;
        if shared
            .devices
            .vmgenid()
            .renew()
            .map_err(cannot("draw a generation ID"))?
        {
            machine.resume_first = match &state.aia {
                Some(aia) => Vec::from_iter(aia.target_of(VMGENID_IRQ)),
                None => state.devices.plic_targets(VMGENID_IRQ),
            };
        }
        Ok(())
    }
}

/// Gives a saved state to a paused VM with new vCPUs, whose RAM is as it was.
pub(super) fn put_back(machine: &mut Machine, state: &Arc<State>) -> Result {
    let (vm, shared) = (machine.vm(), machine.shared.clone());
    shared
        .devices
        .restore(&state.devices)
        .map_err(Error::from)?;
    shared.sse.restore(&state.sse).map_err(Error::from)?;
    if let Some((aia, saved)) = vm.aia.as_ref().zip(state.aia.as_ref()) {
        aia.restore(saved)?;
    }
    vm.marker_page()?
        .write_obj(REPLAY_CODE, GuestAddress(REPLAY_ADDRESS))?;
    flush_icache();
    machine.set_time(state.time)?;
    let has_sstc = vm.platform.isa.contains(&"sstc");
    let restore = |handle: &VcpuHandle| {
        let state = state.clone();
        handle.post(move |it| vcpu::restore(it, &state.harts[it.index], has_sstc))
    };
    let replies = Vec::from_iter(shared.vcpus.iter().map(restore));
    replies
        .into_iter()
        .try_for_each(Reply::wait)
        .map_err(|error| error as _)
}

/// Names the file in an error that is about a snapshot.
fn name_file(path: &Path, error: Box<dyn std::error::Error>) -> Box<dyn std::error::Error> {
    match error.is::<Error>() {
        true => format!("cannot restore {path:?}: {error}").into(),
        false => error,
    }
}
