//! KVM's coalesced MMIO ring, for registers whose stores may wait until a device next looks. If
//! the ring is full, a store exits as usual.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use kvm_bindings::{KVM_COALESCED_MMIO_PAGE_OFFSET, kvm_coalesced_mmio, kvm_coalesced_mmio_ring};
use kvm_ioctls::{IoEventAddress, VcpuFd, VmFd};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::arch::layout::PAGE_SIZE;
use crate::memory::pages::PAGE;

const ENTRIES: usize =
    (PAGE - size_of::<kvm_coalesced_mmio_ring>()) / size_of::<kvm_coalesced_mmio>();

/// `kvm_coalesced_mmio_ring`. KVM writes `last`, and the entries from there up to `first`.
#[repr(C)]
struct Ring {
    first: AtomicU32,
    last: AtomicU32,
    entries: [kvm_coalesced_mmio; ENTRIES],
}

pub struct CoalescedMmio {
    ring: *mut Ring,
    /// For each address, the bits that have been taken from the ring and not yet asked for.
    stored: Vec<(u64, u32)>,
}

// SAFETY: the mapping is ours alone, and tied to no thread.
unsafe impl Send for CoalescedMmio {}

impl CoalescedMmio {
    /// Any vCPU maps the VM's ring.
    pub(super) fn new(vm: &VmFd, vcpu: &VcpuFd, addresses: &[u64]) -> io::Result<Self> {
        for &address in addresses {
            vm.register_coalesced_mmio(IoEventAddress::Mmio(address), 4)?;
        }
        let (access, offset) = (
            ProtFlags::READ | ProtFlags::WRITE,
            u64::from(KVM_COALESCED_MMIO_PAGE_OFFSET) * PAGE_SIZE,
        );
        // SAFETY: the descriptor is open, and a new mapping disturbs nothing.
        let ring = unsafe {
            let fd = BorrowedFd::borrow_raw(vcpu.as_raw_fd());
            mmap(null_mut(), PAGE, access, MapFlags::SHARED, fd, offset)?.cast()
        };
        let stored = addresses.iter().map(|&address| (address, 0)).collect();
        Ok(Self { ring, stored })
    }

    /// The union of the words that the guest has stored at `address` since the last call.
    pub fn take(&mut self, address: u64) -> u32 {
        // SAFETY: the page is mapped while `self` lives, and both fields are atomic.
        let (first, last) = unsafe { (&(*self.ring).first, &(*self.ring).last) };
        let (mut next, end) = (
            first.load(Ordering::Relaxed) as usize,
            last.load(Ordering::Acquire),
        );
        while next != end as usize % ENTRIES {
            // SAFETY: KVM has filled this entry, and leaves it alone until `first` passes it.
            let entry = unsafe { (*self.ring).entries[next] };
            let [a, b, c, d, ..] = entry.data;
            if let (Some(bits), 4) = (self.bits(entry.phys_addr), entry.len) {
                *bits |= u32::from_le_bytes([a, b, c, d]);
            }
            next = (next + 1) % ENTRIES;
        }
        first.store(end, Ordering::Release);
        self.bits(address).map_or(0, std::mem::take)
    }

    fn bits(&mut self, address: u64) -> Option<&mut u32> {
        let (_, bits) = self.stored.iter_mut().find(|(at, _)| *at == address)?;
        Some(bits)
    }
}

impl Drop for CoalescedMmio {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it any more.
        let _ = unsafe { munmap(self.ring.cast(), PAGE) };
    }
}
