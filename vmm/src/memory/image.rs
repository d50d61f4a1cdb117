//! Guest RAM as it once was, kept without a second copy.
//!
//! The used pages move into a memfd, which is then mapped privately in their place. The kernel
//! copies a page when it is written, and `MADV_DONTNEED` discards those copies. At the end the
//! pages move back into anonymous memory.
//!
//! A move goes a chunk at a time and frees each chunk's old pages, so it needs little memory, and
//! the main loop can run in between. RAM reads the same at every moment, even to a disk's system
//! call in flight. Nothing may write to RAM until the move into the memfd is complete, nor while
//! any one chunk moves.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::mm::{Advice, MremapFlags, madvise, mmap, mmap_anonymous, mremap_fixed, munmap};

use super::pages::Pages;
use super::ram::{GuestRam, PRIVATE, READ_WRITE};
use crate::sys::index;

const MIN_CHUNK: u64 = 4 << 20;
/// Each chunk may become a mapping of its own, and `vm.max_map_count` is 65,530 by default.
const MAX_CHUNKS: u64 = 16 << 10;

pub struct RamImage {
    file: File,
    /// The chunks that are mapped from the file. The others were all zeros, and are anonymous.
    mapped: Vec<Range<u64>>,
}

/// RAM's chunks, in order.
pub fn chunks(ram: &GuestRam) -> impl Iterator<Item = Range<u64>> + use<> {
    let bytes = ram.bytes();
    let size = (bytes / MAX_CHUNKS).next_power_of_two().max(MIN_CHUNK);
    let starts = (0..bytes).step_by(index(size));
    starts.map(move |start| start..bytes.min(start + size))
}

impl RamImage {
    pub fn new(ram: &GuestRam) -> io::Result<Self> {
        let file = File::from(memfd_create("checkpoint", MemfdFlags::CLOEXEC)?);
        file.set_len(ram.bytes())?;
        let mapped = Vec::new();
        Ok(Self { file, mapped })
    }

    /// Moves a chunk into the image. It must be zero outside the ascending ranges of `used`.
    pub fn move_in(
        &mut self,
        ram: &GuestRam,
        chunk: Range<u64>,
        used: &[Range<u64>],
    ) -> io::Result<()> {
        let mut is_zero = true;
        for_each_run(ram, &chunk, used, |offset, run| {
            is_zero = false;
            self.file.write_all_at(run, offset)
        })?;
        if !is_zero {
            remap(ram, &chunk, Some(&self.file), |_| Ok(()))?;
            self.mapped.push(chunk);
        }
        Ok(())
    }

    /// Returns RAM to the image, once every chunk has been moved in.
    pub fn discard_writes(&self, ram: &GuestRam) -> io::Result<()> {
        let (start, length) = (ram.host_address().cast(), index(ram.bytes()));
        // SAFETY: RAM stays mapped, and is accessed only as guest memory, which may always change.
        Ok(unsafe { madvise(start, length, Advice::LinuxDontNeed) }?)
    }

    /// Moves a chunk back, as it now is, and tells whether none is left.
    pub fn move_out(&mut self, ram: &GuestRam) -> io::Result<bool> {
        if let Some(chunk) = self.mapped.pop() {
            make_anonymous(ram, &chunk, std::slice::from_ref(&chunk))?;
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&self.file, punch, chunk.start, chunk.end - chunk.start)?;
        }
        Ok(self.mapped.is_empty())
    }
}

/// Moves a chunk, which must be zero outside `used`, from whatever backs it to anonymous memory.
pub fn make_anonymous(ram: &GuestRam, chunk: &Range<u64>, used: &[Range<u64>]) -> io::Result<()> {
    remap(ram, chunk, None, |copy| {
        for_each_run(ram, chunk, used, |offset, run| {
            copy[index(offset - chunk.start)..][..run.len()].copy_from_slice(run);
            Ok(())
        })
    })
}

/// Shows `visit` each run of pages that are not zero, in the part of `used` that is in `chunk`.
fn for_each_run(
    ram: &GuestRam,
    chunk: &Range<u64>,
    used: &[Range<u64>],
    visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let within = used[used.partition_point(|range| range.end <= chunk.start)..]
        .iter()
        .take_while(|range| range.start < chunk.end)
        .map(|range| range.start.max(chunk.start)..range.end.min(chunk.end));
    let (memory, backing) = (ram.memory.clone(), None);
    Pages { memory, backing }.for_each_run_in(&Vec::from_iter(within), &mut |_, _| Ok(()), visit)
}

/// Replaces a chunk with a private mapping of `file` or of zeros, which `fill` sees first. It is
/// prepared elsewhere and takes the chunk's place at once, so an error leaves RAM as it was.
fn remap(
    ram: &GuestRam,
    chunk: &Range<u64>,
    file: Option<&File>,
    fill: impl FnOnce(&mut [u8]) -> io::Result<()>,
) -> io::Result<()> {
    let length = index(chunk.end - chunk.start);
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and is ours alone
    // until it moves. The chunk lies within RAM, which stays mapped and is accessed only as guest memory.
    unsafe {
        let new = match file {
            Some(file) => mmap(null_mut(), length, READ_WRITE, PRIVATE, file, chunk.start),
            None => mmap_anonymous(null_mut(), length, READ_WRITE, PRIVATE),
        }?;
        let place = ram.host_address().add(index(chunk.start)).cast();
        fill(std::slice::from_raw_parts_mut(new.cast(), length))
            .and_then(|()| {
                Ok(mremap_fixed(new, length, length, MremapFlags::MAYMOVE, place).map(drop)?)
            })
            .inspect_err(|_| _ = munmap(new, length))
    }
}
