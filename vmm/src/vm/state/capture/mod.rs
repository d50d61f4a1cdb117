//! A snapshot in memory, for going back inside a running VM. It never waits for a disk.

mod host_memory;
mod ram_image;

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use self::host_memory::HostMemory;
use self::ram_image::RamImage;
use crate::devices::DiskHandle;
use crate::snapshot::{State, pages};
use crate::vm::Error;
use crate::vm::debug::flush_instruction_caches;
use crate::vm::machine::Machine;

/// The bounds on the memory that is left to the host. Within them it is an eighth of what the
/// guest uses, which covers what the guest can write between two checks.
const MIN_RESERVE: u64 = 64 << 20;
const MAX_RESERVE: u64 = 1 << 30;

/// It must be [released](Machine::release_capture), unless the VM ends.
pub struct Capture {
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
}

impl Capture {
    /// Fails unless the host can spare so many more bytes. Ask often while the guest runs, as each
    /// page that it writes is copied.
    pub fn check_memory(&self, more: u64) -> Result<(), Error> {
        let (available, needed) = (HostMemory::get().available(), self.reserve + more);
        if available >= needed {
            return Ok(());
        }
        Err(failed(io::Error::other(format!(
            "the host is short of memory, with {} MiB available where {} MiB are needed; \
             free some, or have the guest use and write less",
            available >> 20,
            needed.div_ceil(1 << 20)
        ))))
    }
}

impl Machine<'_> {
    /// Pauses the VM, and begins a capture. The VM must stay paused until that is complete.
    pub fn capture(&mut self) -> Result<Capture, Error> {
        let state = Arc::new(self.save()?);
        let (ram, pages) = (&self.shared.ram, self.pages());
        let used = pages.candidates().map_err(failed)?;
        let bytes = pages::total(&used);
        let chunks = || ram_image::chunks(ram).collect();
        let capture = Capture {
            state,
            disk_writes: Vec::from_iter(self.shared.devices.disks().iter().map(DiskHandle::writes)),
            image: RamImage::new(ram).map_err(failed)?,
            used,
            in_file: self
                .backing
                .as_ref()
                .map_or_else(VecDeque::new, |_| chunks()),
            outside_image: chunks(),
            reserve: (bytes / 8).clamp(MIN_RESERVE, MAX_RESERVE).min(ram.bytes),
        };
        // What a restored guest has left in its file is about to become our own memory.
        let in_file =
            (self.backing.as_ref()).map_or(0, |_| bytes.saturating_sub(pages.private_bytes()));
        capture.check_memory(in_file)?;
        Ok(capture)
    }

    /// Takes a capture one short step further, and tells whether it is complete.
    pub fn advance_capture(&mut self, capture: &mut Capture) -> Result<bool, Error> {
        let (ram, used) = (&self.shared.ram, &capture.used);
        // The file goes first, as letting go of it later would replace the image's mappings too.
        if let Some(chunk) = capture.in_file.pop_front() {
            ram_image::make_anonymous(ram, &chunk, used).map_err(failed)?;
            if capture.in_file.is_empty() {
                self.let_go_of_file_after(|_| Ok(()))?;
            }
        } else if let Some(chunk) = capture.outside_image.front() {
            (capture.image.move_in(ram, chunk.clone(), used)).map_err(failed)?;
            capture.outside_image.pop_front();
        }
        flush_instruction_caches();
        Ok(capture.outside_image.is_empty())
    }

    /// A disk to which the guest has written since a capture, and which rules out a roll-back.
    pub fn disk_written_since(&self, capture: &Capture) -> Option<&Path> {
        let mut disks = self.shared.devices.disks().iter().zip(&capture.disk_writes);
        disks.find_map(|(disk, &writes)| (disk.writes() != writes).then_some(&*disk.option.path))
    }

    /// Returns the VM to a complete capture, and leaves it paused, on new vCPUs as after a reset.
    /// After an error it is half reset, and must not run again.
    pub fn roll_back(&mut self, capture: &Capture) -> Result<(), Error> {
        // A disk may still be writing from RAM. That write began before the capture, or the caller
        // would have refused, so the image holds the same data for it.
        self.rebuild(|_, _, _| Ok(()))?;
        (capture.image.discard_writes(&self.shared.ram)).map_err(failed)?;
        self.put_back(&capture.state)
    }

    /// Takes one short step in giving a paused VM its RAM back, and tells whether it was the last.
    pub fn release_capture(&mut self, capture: &mut Capture) -> Result<bool, Error> {
        let is_done = capture.image.move_out(&self.shared.ram);
        flush_instruction_caches();
        is_done.map_err(|error| Error::Host("move guest memory out of a sweep's snapshot", error))
    }
}

fn failed(error: io::Error) -> Error {
    Error::Host("keep a snapshot in memory", error)
}
