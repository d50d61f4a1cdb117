//! Guest RAM: one anonymous mapping, which costs nothing until the guest touches it.

use std::io;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::layout::RAM_BASE;

/// KVM maps a huge page only if it is aligned alike for us and for the guest.
const HUGE_PAGE: usize = 2 << 20;
const PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;
const FLAGS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// It is never unmapped, so every VM of this process can rely on it.
#[derive(Debug)]
pub struct Ram {
    pub memory: GuestMemoryMmap,
    pub bytes: u64,
    address: usize,
    end: usize,
}

impl Ram {
    pub fn new(bytes: u64) -> io::Result<Self> {
        let too_much = || io::Error::from(io::ErrorKind::OutOfMemory);
        let length = usize::try_from(bytes).map_err(|_| too_much())?;
        let padded = length.checked_add(HUGE_PAGE).ok_or_else(too_much)?;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(null_mut(), padded, PROTECTION, FLAGS, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let address = (start as usize).next_multiple_of(HUGE_PAGE);
        // SAFETY: the range lies within the mapping, which is never unmapped.
        let region =
            unsafe { MmapRegion::build_raw(address as *mut u8, length, PROTECTION, FLAGS) };
        let region =
            GuestRegionMmap::new(region.map_err(io::Error::other)?, GuestAddress(RAM_BASE));
        let memory = GuestMemoryMmap::from_regions(vec![region.ok_or_else(too_much)?]);
        Ok(Self {
            memory: memory.map_err(io::Error::other)?,
            bytes,
            address,
            end: address + length,
        })
    }

    pub fn host_address(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// A page of the padding behind RAM, which aligning always leaves.
    pub fn spare_page(&self) -> *mut u8 {
        self.end as *mut u8
    }
}

impl vsbi::platform::Memory for Ram {
    fn contains(&self, address: u64, bytes: u64) -> bool {
        let end = address
            .checked_sub(RAM_BASE)
            .and_then(|offset| offset.checked_add(bytes));
        end.is_some_and(|end| end <= self.bytes)
    }

    fn read(&self, address: u64) -> u64 {
        self.memory
            .load(GuestAddress(address), Ordering::Relaxed)
            .unwrap_or(0)
    }

    fn write(&self, address: u64, value: u64) {
        // The model has checked the address.
        let _ = self
            .memory
            .store(value, GuestAddress(address), Ordering::Relaxed);
    }
}
