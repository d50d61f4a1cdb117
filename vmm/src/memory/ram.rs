//! A region of guest memory. Every device, vCPU and memory slot reaches it through this one type.

use std::io;
use std::iter::FusedIterator;
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use vm_memory::guest_memory::GuestMemorySliceIterator;
use vm_memory::{
    Bytes, GuestAddress, GuestMemory, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap,
    GuestMemoryRegion, GuestMemoryResult, GuestRegionMmap, MmapRegion, Permissions, VolatileSlice,
};

use crate::sys::index;

/// KVM maps a huge page only if it is aligned alike for us and for the guest.
const HUGE_PAGE: usize = 2 << 20;
pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
pub(super) const PRIVATE: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// A virtio request takes some twenty small accesses. `GuestMemoryMmap` searches its regions for
/// each, and this gets there with one comparison.
#[derive(Clone, Debug)]
pub struct GuestRam {
    pub memory: GuestMemoryMmap,
    base: u64,
    host: *mut u8,
    len: usize,
}

// SAFETY: the pointer is into `memory`, which is `Send`, and is used only for volatile access.
unsafe impl Send for GuestRam {}
// SAFETY: likewise.
unsafe impl Sync for GuestRam {}

impl GuestRam {
    /// Anonymous memory, which costs nothing until it is touched. It is never unmapped.
    pub fn new(base: u64, bytes: u64) -> io::Result<Self> {
        let length = index(bytes);
        let padded = length.saturating_add(HUGE_PAGE);
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing. The region
        // lies within it.
        let region = unsafe {
            let start = mmap_anonymous(null_mut(), padded, READ_WRITE, PRIVATE)?.cast::<u8>();
            let start = start.add(start.align_offset(HUGE_PAGE));
            let (access, flags) = (
                READ_WRITE.bits().cast_signed(),
                PRIVATE.bits().cast_signed(),
            );
            MmapRegion::build_raw(start, length, access, flags)
        };
        let region = GuestRegionMmap::new(region.map_err(io::Error::other)?, GuestAddress(base));
        let memory = GuestMemoryMmap::from_regions(vec![region.ok_or(io::ErrorKind::OutOfMemory)?]);
        Ok(Self::from(&memory.map_err(io::Error::other)?))
    }

    /// Its guest physical address.
    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn bytes(&self) -> u64 {
        self.len as u64
    }

    pub fn host_address(&self) -> *mut u8 {
        self.host
    }

    #[inline]
    pub fn slice(&self, address: GuestAddress, len: usize) -> Option<VolatileSlice<'_>> {
        let offset = usize::try_from(address.0.checked_sub(self.base)?).ok()?;
        // SAFETY: the range is within the mapping, which lives as long as `self`.
        (len <= self.len.checked_sub(offset)?)
            .then(|| unsafe { VolatileSlice::new(self.host.add(offset), len) })
    }
}

impl From<&GuestMemoryMmap> for GuestRam {
    /// Its first region.
    fn from(memory: &GuestMemoryMmap) -> Self {
        let first = memory.iter().next();
        let (base, host, len) = first.map_or((0, null_mut(), 0), |it| {
            (it.start_addr().0, it.as_ptr(), it.size())
        });
        Self {
            memory: memory.clone(),
            base,
            host,
            len,
        }
    }
}

impl vsbi::platform::Memory for GuestRam {
    fn contains(&self, address: u64, bytes: u64) -> bool {
        self.slice(GuestAddress(address), index(bytes)).is_some()
    }

    fn read(&self, address: u64) -> u64 {
        self.load(GuestAddress(address), Ordering::Relaxed)
            .unwrap_or(0)
    }

    fn write(&self, address: u64, value: u64) {
        // The model has checked the address.
        let _ = self.store(value, GuestAddress(address), Ordering::Relaxed);
    }
}

impl GuestMemory for GuestRam {
    type PhysicalMemory = GuestMemoryMmap;
    type Bitmap = ();

    fn check_range(&self, address: GuestAddress, len: usize, _: Permissions) -> bool {
        self.slice(address, len).is_some()
    }

    #[inline]
    fn get_slices<'a>(
        &'a self,
        address: GuestAddress,
        len: usize,
        _: Permissions,
    ) -> GuestMemoryResult<impl GuestMemorySliceIterator<'a, ()>> {
        match self.slice(address, len) {
            Some(slice) => Ok(Whole(Some(slice))),
            None => Err(GuestMemoryError::InvalidGuestAddress(address)),
        }
    }
}

struct Whole<'a>(Option<VolatileSlice<'a>>);

impl<'a> Iterator for Whole<'a> {
    type Item = GuestMemoryResult<VolatileSlice<'a>>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl FusedIterator for Whole<'_> {}

impl<'a> GuestMemorySliceIterator<'a, ()> for Whole<'a> {
    #[inline]
    fn stop_on_error(self) -> GuestMemoryResult<impl Iterator<Item = VolatileSlice<'a>>> {
        Ok(self.0.into_iter())
    }
}
