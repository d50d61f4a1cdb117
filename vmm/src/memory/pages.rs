//! Finding the pages of guest RAM that are not zero, without touching those that nobody has.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::seek_hole::SeekHole;

use crate::arch::layout::{PAGE_SIZE, RAM_BASE};
use crate::sys::index;
use crate::sys::progress::Progress;

pub const PAGE: usize = 4096;
/// Where RAM starts in a file that backs it, behind one page of header.
pub const RAM_OFFSET: u64 = PAGE_SIZE;
/// What is copied at once: enough to make a system call's cost small, and little enough to cache.
const CHUNK: usize = 64 * PAGE;
/// In `/proc/self/pagemap`: the page is present, or swapped out. `mincore` misses the second.
const TOUCHED: u64 = 0b11 << 62;
/// There too: the page is a file's, and not our own copy.
const FILE_PAGE: u64 = 1 << 61;

/// Guest RAM: a private mapping, anonymous except where a snapshot file shows through.
#[derive(Clone)]
pub struct Pages {
    pub memory: GuestMemoryMmap,
    pub backing: Option<Arc<File>>,
}

impl Pages {
    pub fn bytes(&self) -> u64 {
        self.memory.last_addr().0 + 1 - RAM_BASE
    }

    /// Shows `visit` each run of pages that are not zero, with its offset in RAM, in order.
    pub fn for_each_run(
        &self,
        progress: Progress,
        visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.for_each_run_in(&self.candidates()?, progress, visit)
    }

    /// The same within some ranges.
    pub fn for_each_run_in(
        &self,
        ranges: &[Range<u64>],
        progress: Progress,
        visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let read = |offset, buffer: &mut [u8]| {
            let address = GuestAddress(RAM_BASE + offset);
            (self.memory.read_slice(buffer, address)).map_err(io::Error::other)
        };
        nonzero_runs(ranges, read, progress, visit)
    }

    /// The ranges that may hold something. The file is asked first: if it is being overwritten,
    /// its pages have become our own by then.
    pub fn candidates(&self) -> io::Result<Vec<Range<u64>>> {
        let stored = self.backing.as_ref().map(|file| stored(file, self.bytes()));
        let mut ranges = stored.transpose()?.unwrap_or_default();
        // Without /proc, every page has to be looked at.
        let touched = self.touched(0).ok();
        ranges.extend(touched.unwrap_or_else(|| Vec::from_iter(Some(0..self.bytes()))));
        ranges.sort_by_key(|range| range.start);
        Ok(joined(ranges, 0))
    }

    /// The kernel's account of our pages. The first call must come before the sandbox.
    pub fn page_map() -> Option<&'static File> {
        static MAP: LazyLock<Option<File>> =
            LazyLock::new(|| File::open("/proc/self/pagemap").ok());
        MAP.as_ref()
    }

    /// How much of RAM is this process's own memory, as far as it can tell.
    pub fn private_bytes(&self) -> u64 {
        total(&self.touched(FILE_PAGE).unwrap_or_default())
    }

    /// Leaves out the pages that have any of the bits `except`.
    fn touched(&self, except: u64) -> io::Result<Vec<Range<u64>>> {
        let map = Self::page_map().ok_or(io::ErrorKind::NotFound)?;
        let start = self.memory.get_host_address(GuestAddress(RAM_BASE));
        let first = start.map_err(io::Error::other)? as u64 / PAGE_SIZE;
        let pages = self.bytes() / PAGE_SIZE;
        let (mut ranges, mut entries) = (Vec::new(), vec![[0; 8]; 4096]);
        for done in (0..pages).step_by(entries.len()) {
            entries.truncate(index(pages - done));
            map.read_exact_at(entries.as_flattened_mut(), (first + done) * 8)?;
            for (page, &entry) in (done..).zip(&entries) {
                let entry = u64::from_ne_bytes(entry);
                if entry & TOUCHED != 0 && entry & except == 0 {
                    join(&mut ranges, page * PAGE_SIZE..(page + 1) * PAGE_SIZE, 0);
                }
            }
        }
        Ok(ranges)
    }
}

/// The ranges of RAM for which a snapshot file has no hole.
pub fn stored(file: &File, memory: u64) -> io::Result<Vec<Range<u64>>> {
    let (mut file, mut ranges, mut done) = (file.try_clone()?, Vec::new(), 0);
    while let Some(data) = file.seek_data(RAM_OFFSET + done)?
        && data < RAM_OFFSET + memory
        && let Some(hole) = file.seek_hole(data)?
    {
        let start = data.saturating_sub(RAM_OFFSET) / PAGE_SIZE * PAGE_SIZE;
        let end = hole.saturating_sub(RAM_OFFSET).next_multiple_of(PAGE_SIZE);
        done = end.clamp(start + PAGE_SIZE, memory);
        ranges.push(start..done);
    }
    Ok(ranges)
}

pub fn nonzero_runs(
    ranges: &[Range<u64>],
    read: impl Fn(u64, &mut [u8]) -> io::Result<()>,
    progress: Progress,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let total = total(ranges);
    // On the stack, which a thread gives back as it ends. The heap would keep these pages.
    let (mut done, mut buffer) = (0, [0; CHUNK]);
    for range in ranges {
        for start in range.clone().step_by(CHUNK) {
            let chunk = &mut buffer[..index(range.end - start).min(CHUNK)];
            read(start, chunk)?;
            let mut at = 0;
            while at < chunk.len() {
                let pages = chunk[at..].as_chunks().0.iter();
                let length = pages.take_while(|page| !is_zero(page)).count() * PAGE;
                if length > 0 {
                    visit(start + at as u64, &chunk[at..at + length])?;
                }
                at += length + PAGE;
            }
            done += chunk.len() as u64;
            progress(done, total)?;
        }
    }
    Ok(())
}

pub fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn is_zero(page: &[u8; PAGE]) -> bool {
    *page == [0; PAGE]
}

/// Adds a range that starts no earlier than the last, as part of it if at most `gap` lies between.
pub fn join(ranges: &mut Vec<Range<u64>>, next: Range<u64>, gap: u64) {
    match ranges.last_mut() {
        Some(last) if next.start <= last.end + gap => last.end = last.end.max(next.end),
        _ => ranges.push(next),
    }
}

pub fn joined(sorted: Vec<Range<u64>>, gap: u64) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    for range in sorted {
        join(&mut ranges, range, gap);
    }
    ranges
}
