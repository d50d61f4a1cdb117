//! A guest's virtual addresses, as the privileged specification's Sv39, Sv48 and Sv57 define them.
//!
//! This is a debugger's view: permissions are ignored, and no A or D bit is set. The tables are the
//! guest's, and may hold anything or change under us. A walk reads at most five entries, and only RAM.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::{
    Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, VolatileMemory,
    VolatileSlice,
};

use crate::arch::layout::PAGE_SIZE;

pub(crate) const PAGE_BITS: u32 = 12;
pub(crate) const INDEX_BITS: u32 = 9;
const PPN_MASK: u64 = (1 << 44) - 1;

pub(crate) const VALID: u64 = 1 << 0;
pub(crate) const READ: u64 = 1 << 1;
const WRITE: u64 = 1 << 2;
pub(crate) const EXECUTE: u64 = 1 << 3;
const NAPOT: u64 = 1 << 63;
/// Svnapot's one size, 64 KiB.
const NAPOT_BITS: u32 = 16;

/// An address that leads to no RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the guest's page tables map no RAM at {0:#x}")]
pub struct Unmapped(pub u64);

/// Guest memory as a hart with a given `satp` sees it.
#[derive(Clone, Copy, Debug)]
pub struct AddressSpace<'a> {
    memory: &'a GuestMemoryMmap,
    satp: u64,
    /// RAM is one region. Finding it once makes each step of a walk several times cheaper.
    ram: Option<(u64, VolatileSlice<'a>)>,
}

impl<'a> AddressSpace<'a> {
    pub fn new(memory: &'a GuestMemoryMmap, satp: u64) -> Self {
        let ram = memory
            .iter()
            .next()
            .and_then(|ram| Some((ram.start_addr().0, ram.as_volatile_slice().ok()?)));
        Self { memory, satp, ram }
    }

    /// The physical address, which is in RAM.
    pub fn translate(&self, address: u64) -> Result<u64, Unmapped> {
        let physical = match self.satp >> 60 {
            0 => Some(address),
            _ => self.walk(address),
        };
        physical
            .filter(|&physical| self.physical_word(physical & !7).is_some())
            .ok_or(Unmapped(address))
    }

    /// The root table, and how many levels there are, if paging is on.
    #[inline]
    pub(crate) fn root(&self) -> Option<(u64, u32)> {
        let levels = match self.satp >> 60 {
            8 => 3,
            9 => 4,
            10 => 5,
            _ => return None,
        };
        Some(((self.satp & PPN_MASK) << PAGE_BITS, levels))
    }

    fn walk(&self, address: u64) -> Option<u64> {
        let (mut table, levels) = self.root()?;
        let upper = address.cast_signed() >> (PAGE_BITS + INDEX_BITS * levels - 1);
        if !matches!(upper, 0 | -1) {
            return None;
        }
        for level in (0..levels).rev() {
            let bits = PAGE_BITS + INDEX_BITS * level;
            let slot = table + (address >> bits) % (1 << INDEX_BITS) * 8;
            let entry = self.physical_word(slot)?;
            if entry & VALID == 0 || entry & (READ | WRITE) == WRITE {
                return None;
            }
            let base = target(entry);
            if entry & (READ | EXECUTE) == 0 {
                table = base;
                continue;
            }
            let (size, low_bits) = match entry & NAPOT {
                0 => (1 << bits, 0),
                _ if level == 0 => (1 << NAPOT_BITS, 1 << (NAPOT_BITS - 1)),
                _ => return None,
            };
            return (base % size == low_bits).then(|| base - low_bits + address % size);
        }
        None
    }

    /// Fills `bytes`, or fails with the first address that is not mapped.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Unmapped> {
        pieces(address, bytes.len()).try_for_each(|(address, part)| {
            self.memory
                .read_slice(&mut bytes[part], GuestAddress(self.translate(address)?))
                .map_err(|_| Unmapped(address))
        })
    }

    /// Writes all of `bytes`, even to a read-only page, or none of them.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Unmapped> {
        let pages: Vec<_> = pieces(address, bytes.len())
            .map(|(address, part)| Ok((self.translate(address)?, part)))
            .collect::<Result<_, _>>()?;
        pages.into_iter().try_for_each(|(physical, part)| {
            self.memory
                .write_slice(&bytes[part], GuestAddress(physical))
                .map_err(|_| Unmapped(address))
        })
    }

    /// The aligned doubleword at `address`.
    pub fn word(&self, address: u64) -> Result<u64, Unmapped> {
        self.physical_word(self.translate(address)?)
            .ok_or(Unmapped(address))
    }

    /// The same at an address that is translated already.
    #[inline]
    pub fn physical_word(&self, address: u64) -> Option<u64> {
        let (start, ram) = self.ram.as_ref()?;
        let offset = address.checked_sub(*start)?.try_into().ok()?;
        Some(
            ram.get_atomic_ref::<AtomicU64>(offset)
                .ok()?
                .load(Ordering::Relaxed),
        )
    }
}

/// Where an entry points. The mask also drops Svpbmt's memory type.
pub(crate) fn target(entry: u64) -> u64 {
    (entry >> 10 & PPN_MASK) << PAGE_BITS
}

/// Splits an access at page boundaries: each piece's address, and its place in the buffer.
fn pieces(address: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (at, start) = (address.wrapping_add(done as u64), done);
        done = len.min(done + usize::try_from(PAGE_SIZE - at % PAGE_SIZE).ok()?);
        (start < len).then_some((at, start..done))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::arch::layout::RAM_BASE;

    const LEAF: u64 = VALID | READ;
    const HIGH: u64 = 0xffff_ffff_8000_0000;
    const DATA: u64 = RAM_BASE + 0x20_0000;

    fn ram() -> GuestMemoryMmap {
        GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), 4 << 20)]).unwrap()
    }

    /// Maps `address` by an entry at level `leaf`, with one table for each level. Returns `satp`.
    fn map(ram: &GuestMemoryMmap, levels: u64, leaf: u64, address: u64, entry: u64) -> u64 {
        let table = |level| RAM_BASE + level * 0x1000;
        for level in leaf..levels {
            let slot = table(level) + ((address >> (12 + 9 * level)) & 511) * 8;
            let entry = match level == leaf {
                true => entry,
                false => (table(level - 1) >> 2) | VALID,
            };
            ram.write_obj(entry, GuestAddress(slot)).unwrap();
        }
        ((levels + 5) << 60) | (0xabcd << 44) | (table(levels - 1) >> 12)
    }

    #[test]
    fn every_mode_maps_every_page_size() {
        for levels in 3..=5 {
            for (leaf, base, offset) in [
                (0, DATA, 0xabc),
                (1, DATA, 0x1a_bcde),
                (2, RAM_BASE, 0x3a_bcde),
            ] {
                let ram = ram();
                let uncached = 1 << 61;
                let satp = map(&ram, levels, leaf, HIGH, (base >> 2) | LEAF | uncached);
                let space = AddressSpace::new(&ram, satp);
                assert_eq!(space.translate(HIGH + offset), Ok(base + offset));
                assert_eq!(space.translate(HIGH - 1), Err(Unmapped(HIGH - 1)));
                assert!(space.translate(HIGH ^ (1 << 62)).is_err());
            }
        }
        let ram = ram();
        assert_eq!(AddressSpace::new(&ram, 0).translate(DATA), Ok(DATA));
        assert!(AddressSpace::new(&ram, 0).translate(0x1000_0000).is_err());
    }

    #[test]
    fn a_napot_page_takes_four_more_bits_from_the_address() {
        let ram = ram();
        let satp = map(
            &ram,
            3,
            0,
            HIGH + 0x3000,
            ((DATA + 0x8000) >> 2) | LEAF | NAPOT,
        );
        let found = AddressSpace::new(&ram, satp).translate(HIGH + 0x3456);
        assert_eq!(found, Ok(DATA + 0x3456));
    }

    #[test]
    fn what_would_fault_is_unmapped() {
        let page = DATA >> 2;
        for (leaf, entry) in [
            (0, page | READ),
            (0, page | VALID),
            (0, page | VALID | WRITE | EXECUTE),
            (0, page | LEAF | NAPOT),
            (0, (0x1000_0000 >> 2) | LEAF),
            (1, ((DATA + 0x1000) >> 2) | LEAF),
            (1, VALID),
        ] {
            let ram = ram();
            let space = AddressSpace::new(&ram, map(&ram, 3, leaf, HIGH, entry));
            assert_eq!(space.word(HIGH), Err(Unmapped(HIGH)), "{entry:#x}");
        }
    }

    #[test]
    fn an_access_crosses_pages_and_a_write_is_whole_or_nothing() {
        let ram = ram();
        map(&ram, 3, 0, HIGH, ((DATA + 0x5000) >> 2) | LEAF);
        let space = AddressSpace::new(&ram, map(&ram, 3, 0, HIGH + 0x1000, (DATA >> 2) | LEAF));
        let mut bytes = [0; 4];
        space.write(HIGH + 0xffe, b"abcd").unwrap();
        space.read(HIGH + 0xffe, &mut bytes).unwrap();
        assert_eq!(&bytes, b"abcd");
        assert_eq!(ram.read_obj::<[u8; 2]>(GuestAddress(DATA)).unwrap(), *b"cd");
        assert_eq!(
            space.write(HIGH + 0x1ffe, b"abcd"),
            Err(Unmapped(HIGH + 0x2000))
        );
        assert_eq!(space.word(HIGH + 0x1ff8), Ok(0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        /// The root is full of one entry, which may well point back at the root.
        #[test]
        fn no_table_leads_outside_ram(mode in 7..12_u64, bits: u64, page in 0..2_u64, address: i32) {
            let ram = ram();
            let entry = (bits & !(PPN_MASK << 10)) | ((RAM_BASE + page * 0x3f_f000) >> 2);
            ram.write_slice(&entry.to_le_bytes().repeat(512), GuestAddress(RAM_BASE)).unwrap();
            let space = AddressSpace::new(&ram, (mode << 60) | (RAM_BASE >> 12));
            if let Ok(physical) = space.translate(i64::from(address).cast_unsigned()) {
                prop_assert!((RAM_BASE..RAM_BASE + (4 << 20)).contains(&physical));
            }
        }
    }
}
