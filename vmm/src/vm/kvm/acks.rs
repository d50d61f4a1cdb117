//! Virtio interrupt acknowledgements, which KVM notes in its coalesced MMIO ring.
//!
//! On an edge-triggered line an acknowledgement has no effect until the device next looks at its
//! interrupt status, so it need not cost an exit. If the ring is full, it exits as usual.

use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU32, Ordering};

use kvm_bindings::{KVM_COALESCED_MMIO_PAGE_OFFSET, kvm_coalesced_mmio, kvm_coalesced_mmio_ring};
use kvm_ioctls::{IoEventAddress, VmFd};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_INTERRUPT_ACK;

use super::{Doing, Error};
use crate::layout::{IRQ_SOURCES, PAGE_SIZE, VIRTIO_BASE, virtio_base, virtio_irq};

const PAGE: usize = 4096;
const ENTRIES: usize =
    (PAGE - size_of::<kvm_coalesced_mmio_ring>()) / size_of::<kvm_coalesced_mmio>();

/// `kvm_coalesced_mmio_ring`. KVM writes `last`, and the entries from there up to `first`.
#[repr(C)]
struct Page {
    first: AtomicU32,
    last: AtomicU32,
    entries: [kvm_coalesced_mmio; ENTRIES],
}

pub struct Acks {
    page: *mut Page,
    /// The bits taken from the ring and not yet asked for, by interrupt.
    waiting: [u32; IRQ_SOURCES as usize + 1],
}

// SAFETY: the mapping is ours alone, and tied to no thread.
unsafe impl Send for Acks {}

impl Acks {
    /// Catches the acknowledgements of the first `slots` devices. Any vCPU maps the VM's ring.
    pub fn new(vm: &VmFd, vcpu: &impl AsRawFd, slots: u32) -> Result<Self, Error> {
        const WHAT: &str = "take a device's acknowledgements";
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, vcpu.as_raw_fd());
        let offset = i64::from(KVM_COALESCED_MMIO_PAGE_OFFSET) * PAGE_SIZE.cast_signed();
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let page = unsafe { libc::mmap(null_mut(), PAGE, access, libc::MAP_SHARED, fd, offset) };
        if page == libc::MAP_FAILED {
            return Err(kvm_ioctls::Error::from(io::Error::last_os_error())).doing(WHAT);
        }
        let acks = Self {
            page: page.cast(),
            waiting: [0; _],
        };
        for slot in 0..slots {
            let register = virtio_base(slot) + u64::from(VIRTIO_MMIO_INTERRUPT_ACK);
            vm.register_coalesced_mmio(IoEventAddress::Mmio(register), 4)
                .doing(WHAT)?;
        }
        Ok(acks)
    }

    /// The bits that the guest has acknowledged for `irq` since the last call.
    pub fn take(&mut self, irq: u32) -> u32 {
        // SAFETY: the page is mapped while `self` lives, and both fields are atomic.
        let (first, last) = unsafe { (&(*self.page).first, &(*self.page).last) };
        let (mut next, end) = (
            first.load(Ordering::Relaxed) as usize,
            last.load(Ordering::Acquire),
        );
        while next != end as usize % ENTRIES {
            // SAFETY: KVM has filled this entry, and leaves it alone until `first` passes it.
            let entry = unsafe { (*self.page).entries[next] };
            let [a, b, c, d, ..] = entry.data;
            let slot = u32::try_from((entry.phys_addr - VIRTIO_BASE) / PAGE_SIZE);
            // The specification allows only whole words.
            if let (Ok(slot), 4) = (slot, entry.len) {
                self.waiting[virtio_irq(slot) as usize] |= u32::from_le_bytes([a, b, c, d]);
            }
            next = (next + 1) % ENTRIES;
        }
        first.store(end, Ordering::Release);
        self.waiting.get_mut(irq as usize).map_or(0, std::mem::take)
    }
}

impl Drop for Acks {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing refers to it any more.
        unsafe { libc::munmap(self.page.cast(), PAGE) };
    }
}
