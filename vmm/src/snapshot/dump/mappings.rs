//! Listing where a kernel has mapped RAM. The tables are the guest's, and may form a cycle.

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::arch::layout::{PAGE_SIZE, RAM_BASE};
use crate::arch::paging::{AddressSpace, EXECUTE, INDEX_BITS, PAGE_BITS, READ, VALID, target};
use crate::sys::log;

/// An ELF file counts its segments in 16 bits.
const MAX_MAPPINGS: usize = 65_000;
/// Enough for 128 GiB in small pages.
const MAX_TABLES: usize = 1 << 16;
const USER: u64 = 1 << 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub address: u64,
    pub physical: u64,
    pub bytes: u64,
}

struct Walk<'a> {
    memory: &'a GuestMemoryMmap,
    space: AddressSpace<'a>,
    /// The bits above those of an address that the tables decode.
    unused_bits: u32,
    tables: usize,
    found: Vec<Mapping>,
}

/// The supervisor's mappings of RAM, other than those of a page to itself, highest first: that is
/// where Linux has its own image and its map of all RAM, which matter most if the list is cut short.
pub fn of_kernel(memory: &GuestMemoryMmap, satp: u64) -> Vec<Mapping> {
    let space = AddressSpace::new(memory, satp);
    let Some((root, levels)) = space.root() else {
        return Vec::new();
    };
    let mut walk = Walk {
        memory,
        space,
        unused_bits: 64 - PAGE_BITS - INDEX_BITS * levels,
        tables: 0,
        found: Vec::new(),
    };
    if walk.table(root, levels - 1, 0).is_none() {
        log::guest_fault(
            "the guest has too many mappings for a dump; the lowest virtual addresses are left out",
        );
    }
    walk.found
}

impl Walk<'_> {
    /// Returns `None` at a limit.
    fn table(&mut self, table: u64, level: u32, base: u64) -> Option<()> {
        self.tables += 1;
        (self.tables <= MAX_TABLES).then_some(())?;
        let mut entries = [[0; 8]; 1 << INDEX_BITS];
        let read = (self.memory).read_slice(entries.as_flattened_mut(), GuestAddress(table));
        if read.is_err() {
            return Some(());
        }
        let bytes = PAGE_SIZE << (INDEX_BITS * level);
        for (index, entry) in entries.into_iter().enumerate().rev() {
            let (entry, address) = (u64::from_le_bytes(entry), base + index as u64 * bytes);
            match (entry & VALID != 0, entry & (READ | EXECUTE) != 0) {
                (true, true) if entry & USER == 0 => self.leaf(address, bytes)?,
                (true, false) if level > 0 => self.table(target(entry), level - 1, address)?,
                _ => {}
            }
        }
        Some(())
    }

    fn leaf(&mut self, address: u64, bytes: u64) -> Option<()> {
        let extended = (address << self.unused_bits).cast_signed() >> self.unused_bits;
        let address = extended.cast_unsigned();
        // A page of more than a gibibyte may begin below RAM.
        let first = |skip| Some((skip, self.space.translate(address + skip).ok()?));
        let start = first(0).or_else(|| (bytes > RAM_BASE).then(|| first(RAM_BASE))?);
        let Some((skip, physical)) = start.filter(|&(skip, physical)| physical != address + skip)
        else {
            return Some(());
        };
        let address = address + skip;
        let bytes = (bytes - skip).min(self.memory.last_addr().0 + 1 - physical);
        match self.found.last_mut() {
            Some(next)
                if address.wrapping_add(bytes) == next.address
                    && physical + bytes == next.physical =>
            {
                (next.address, next.physical, next.bytes) = (address, physical, next.bytes + bytes);
            }
            _ => self.found.push(Mapping {
                address,
                physical,
                bytes,
            }),
        }
        (self.found.len() < MAX_MAPPINGS).then_some(())
    }
}
