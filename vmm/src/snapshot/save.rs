//! Saving a VM, as a snapshot or as a core dump.

use std::fs::File;

use super::config::SavedConfig;
use super::state::Processor;
use super::writer::Writer;
use super::{State, dump, vcpu};
use crate::machine::job::Job;
use crate::machine::{Machine, Result};
use crate::sys::progress::Progress;

/// `resume` says whether a running VM goes on afterwards. By default it does unless its next write
/// to a disk would make the snapshot useless.
pub fn write_snapshot(
    machine: &mut Machine,
    file: File,
    resume: Option<bool>,
) -> Result<Box<dyn Job>> {
    check_saveable(machine)?;
    let disks = machine.shared.devices.disks().to_vec();
    let may_write = disks.iter().any(|disk| !disk.option.read_only);
    Writer::start(
        machine,
        resume.map_or(may_write, |resume| !resume),
        |machine| {
            let (mut state, ram) = (save(machine)?, machine.pages());
            Ok(Box::new(move |progress: Progress| {
                state.config.disks = super::stamp_disks(&disks, progress)?;
                super::write(&file, state, &ram, progress)
            }))
        },
    )
}

pub fn write_dump(machine: &mut Machine, file: File) -> Result<Box<dyn Job>> {
    Writer::start(machine, false, |machine| {
        let (harts, ram) = (machine.shared.try_on_all(vcpu::dump)?, machine.pages());
        Ok(Box::new(move |progress: Progress| {
            dump::write(&file, &harts, &ram, progress)
        }))
    })
}

/// Fails if the guest may have state that KVM does not show.
fn check_saveable(machine: &Machine) -> Result {
    if machine.vm().has_kvm_pmu && !machine.shared.is_bridged() {
        return Err(
            "the guest may be using KVM's own PMU, which only the bridge lets us see; run \
                    `hartbreak bridge install` as root, and start the VM again"
                .into(),
        );
    }
    Ok(())
}

/// All of a paused VM but its RAM and the stamps of its disks.
pub(super) fn save(machine: &Machine) -> Result<State> {
    check_saveable(machine)?;
    let (shared, vm) = (&machine.shared, machine.vm());
    if machine.status().guest_has_ended() || shared.on_all(|vcpu| vcpu.is_halted()).contains(&true)
    {
        return Err(
            "the guest has ended, and could not go on from a snapshot; take a dump instead".into(),
        );
    }
    // First, as a hart that turns out to have restarted loses its events and its IMSIC.
    let harts = shared
        .try_on_all(vcpu::save)
        .map_err(|error| error as Box<dyn std::error::Error>)?;
    let aia = vm.aia.as_ref().map(|aia| aia.save(harts.len()));
    Ok(State {
        config: SavedConfig::of(&machine.config, aia.is_some(), vm.has_kvm_pmu),
        processor: Processor::of(&vm.platform),
        time: machine.paused_time(),
        harts,
        aia: aia.transpose()?,
        devices: shared.devices.save(),
        sse: shared.sse.save(),
    })
}
