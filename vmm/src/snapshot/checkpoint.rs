//! A snapshot in memory, for going back inside a running VM. It never waits for a disk.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::State;
use super::restore::put_back;
use super::save::save;
use crate::devices::DiskHandle;
use crate::machine::{Machine, Result, cannot};
use crate::memory::image::{self, RamImage};
use crate::memory::pages;
use crate::sys::host_memory::HostMemory;
use crate::vcpu::Shared;

/// The bounds on the memory that is left to the host. Within them it is an eighth of what the
/// guest uses, which covers what the guest can write between two checks.
const MIN_RESERVE: u64 = 64 << 20;
const MAX_RESERVE: u64 = 1 << 30;
/// How long the main loop moves memory before it serves everybody else.
const SLICE: Duration = Duration::from_millis(10);
const KEEP: &str = "keep a snapshot in memory";

/// Every method but [`Checkpoint::check_memory`] needs the VM held. It must be
/// [released](Checkpoint::release), unless the VM ends.
pub struct Checkpoint {
    state: Arc<State>,
    /// How many writes each disk had been given.
    disk_writes: Vec<u64>,
    image: RamImage,
    /// RAM is zero outside these.
    used: Vec<Range<u64>>,
    /// The chunks of RAM that are yet to leave a restored VM's file, and to enter the image.
    in_file: VecDeque<Range<u64>>,
    outside_image: VecDeque<Range<u64>>,
    reserve: u64,
    pub rollbacks: u64,
}

impl Checkpoint {
    /// The VM must stay held until [`Checkpoint::advance`] is done.
    pub fn begin(machine: &mut Machine) -> Result<Self> {
        let state = Arc::new(save(machine)?);
        let (Shared { ram, devices, .. }, pages) = (&*machine.shared, machine.pages());
        let used = pages.candidates().map_err(cannot(KEEP))?;
        let (bytes, is_backed) = (pages::total(&used), machine.backing.is_some());
        let checkpoint = Self {
            state,
            disk_writes: devices.disks().iter().map(DiskHandle::writes).collect(),
            image: RamImage::new(ram).map_err(cannot(KEEP))?,
            used,
            in_file: image::chunks(ram).filter(|_| is_backed).collect(),
            outside_image: image::chunks(ram).collect(),
            reserve: (bytes / 8).clamp(MIN_RESERVE, MAX_RESERVE).min(ram.bytes()),
            rollbacks: 0,
        };
        // What a restored guest has left in its file is about to become our own memory.
        let in_file = is_backed.then(|| bytes.saturating_sub(pages.private_bytes()));
        checkpoint.check_memory(in_file.unwrap_or(0))?;
        machine.has_checkpoint = true;
        Ok(checkpoint)
    }

    /// Fails unless the host can spare so many more bytes. Ask often while the guest runs, as each
    /// page that it writes is copied.
    pub fn check_memory(&self, more: u64) -> Result {
        let (available, needed) = (HostMemory::get().available(), self.reserve + more);
        if available >= needed {
            return Ok(());
        }
        Err(format!(
            "cannot {KEEP}: the host is short of memory, with {} MiB available where {} MiB are \
             needed; free some, or have the guest use and write less",
            available >> 20,
            needed.div_ceil(1 << 20)
        )
        .into())
    }

    /// Works on the snapshot for a while, and tells whether it is complete.
    pub fn advance(&mut self, machine: &mut Machine) -> Result<bool> {
        self.check_memory(0)?;
        let ram = machine.shared.ram.clone();
        for_a_slice(|| {
            // The file goes first, as letting go of it later would replace the image's mappings too.
            if let Some(chunk) = self.in_file.pop_front() {
                image::make_anonymous(&ram, &chunk, &self.used).map_err(cannot(KEEP))?;
                if self.in_file.is_empty() {
                    machine.release_backing(|| Ok(()))?;
                }
            } else if let Some(chunk) = self.outside_image.pop_front() {
                self.image
                    .move_in(&ram, chunk, &self.used)
                    .map_err(cannot(KEEP))?;
            }
            Ok(self.outside_image.is_empty())
        })
    }

    /// Returns the VM to the snapshot, on new vCPUs as after a reset. A refusal changes nothing.
    /// Any other error leaves the VM half reset, and so ends it.
    pub fn roll_back(&mut self, machine: &mut Machine) -> Result {
        let mut disks = machine.shared.devices.disks().iter().zip(&self.disk_writes);
        if let Some((disk, _)) = disks.find(|&(disk, &writes)| disk.writes() != writes) {
            return Err(format!(
                "the guest has written to the disk {:?}, so it cannot go back to the snapshot and stays as it is now",
                disk.option.path
            ).into());
        }
        // A disk may still be writing from RAM. That write began before the snapshot, so the image
        // holds the same data for it.
        let result = machine.rebuild(false).and_then(|()| {
            self.image
                .discard_writes(&machine.shared.ram)
                .map_err(cannot(KEEP))?;
            put_back(machine, &self.state)
        });
        let failed =
            |error| format!("going back to the snapshot failed, which ends the VM: {error}");
        machine.end_on_error(result).map_err(failed)?;
        self.rollbacks += 1;
        Ok(())
    }

    /// Gives the VM its RAM back for a while, and tells whether that is done. An error ends the VM.
    pub fn release(&mut self, machine: &mut Machine) -> Result<bool> {
        let failed = cannot("move guest memory out of a sweep's snapshot");
        let step = for_a_slice(|| Ok(self.image.move_out(&machine.shared.ram).map_err(&failed)?));
        machine.has_checkpoint = matches!(step, Ok(false));
        machine.end_on_error(step)
    }
}

/// Repeats `step` until it is done or its time is up, and tells which.
fn for_a_slice(mut step: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < SLICE {
        if step()? {
            return Ok(true);
        }
    }
    Ok(false)
}
