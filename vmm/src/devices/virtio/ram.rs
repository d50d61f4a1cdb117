//! Guest RAM as the virtqueues see it.
//!
//! A request takes some twenty small accesses. `GuestMemoryMmap` searches its regions for each,
//! and ours is one region, so this view gets there with one comparison.

use std::iter::FusedIterator;
use std::sync::Arc;

use vm_memory::guest_memory::GuestMemorySliceIterator;
use vm_memory::{
    GuestAddress, GuestMemory, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap,
    GuestMemoryResult, Permissions, VolatileSlice,
};

use crate::layout::RAM_BASE;

#[derive(Clone)]
pub struct Ram {
    _mapping: Arc<GuestMemoryMmap>,
    start: *mut u8,
    len: usize,
}

// SAFETY: the pointer is into `_mapping`, which is `Send`, and is only used for volatile access.
unsafe impl Send for Ram {}

impl Ram {
    pub fn new(memory: &GuestMemoryMmap) -> Self {
        let region = memory.find_region(GuestAddress(RAM_BASE));
        let (start, len) = region.map_or((std::ptr::null_mut(), 0), |it| (it.as_ptr(), it.size()));
        Self {
            _mapping: Arc::new(memory.clone()),
            start,
            len,
        }
    }

    #[inline]
    pub fn slice(&self, address: GuestAddress, len: usize) -> Option<VolatileSlice<'_>> {
        let offset = usize::try_from(address.0.checked_sub(RAM_BASE)?).ok()?;
        // SAFETY: the range is within the mapping, which lives as long as `self`.
        (len <= self.len.checked_sub(offset)?)
            .then(|| unsafe { VolatileSlice::new(self.start.add(offset), len) })
    }
}

impl GuestMemory for Ram {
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
