//! A small virtio driver for the device in slot 0, with offsets taken from the specification.

use vm_memory::{Bytes, GuestAddress};

use super::{Board, eventually};
use crate::arch::layout::{RAM_BASE, VIRTIO_BASE};
use crate::devices::halves;

pub const SIZE: u16 = 16;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const EVENT_IDX: u64 = 1 << 29;
/// Free for buffers.
pub const DATA: u64 = RAM_BASE + (1 << 20);

pub const STATUS: u64 = VIRTIO_BASE + 0x70;
pub const INTERRUPT: u64 = VIRTIO_BASE + 0x60;
pub const ACKNOWLEDGE: u64 = VIRTIO_BASE + 0x64;

/// A descriptor: address, length, flags and next.
pub type Descriptor = (u64, u32, u16, u16);

pub fn table(queue: u32) -> u64 {
    RAM_BASE + 0x4000 * u64::from(queue)
}

pub fn avail(queue: u32) -> u64 {
    table(queue) + 0x1000
}

fn used(queue: u32) -> u64 {
    table(queue) + 0x2000
}

impl Board {
    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        bytes
    }

    fn index(&self, ring: u64) -> u16 {
        self.memory.read_obj(GuestAddress(ring + 2)).unwrap()
    }

    pub fn start(&self, features: u64, queues: u32) {
        self.write(STATUS, 0);
        self.write(STATUS, 3);
        for (page, bits) in (0..).zip(halves(features | 1 << 32)) {
            self.write(VIRTIO_BASE + 0x24, page);
            self.write(VIRTIO_BASE + 0x20, bits);
        }
        self.write(STATUS, 11);
        for queue in 0..queues {
            self.put(table(queue), &[0; 0x3000]);
            self.write(VIRTIO_BASE + 0x30, queue);
            self.write(VIRTIO_BASE + 0x38, SIZE.into());
            for (register, address) in [
                (0x80, table(queue)),
                (0x90, avail(queue)),
                (0xa0, used(queue)),
            ] {
                self.write(VIRTIO_BASE + register, halves(address)[0]);
            }
            self.write(VIRTIO_BASE + 0x44, 1);
        }
        self.write(STATUS, 15);
    }

    pub fn describe(&self, at: u64, descriptors: &[Descriptor]) {
        for (at, (address, len, flags, next)) in (at..).step_by(16).zip(descriptors) {
            let fields = [
                &address.to_le_bytes()[..],
                &len.to_le_bytes(),
                &flags.to_le_bytes(),
                &next.to_le_bytes(),
            ];
            self.put(at, &fields.concat());
        }
    }

    /// Makes a chain available, without a notification.
    pub fn offer(&self, queue: u32, head: u16, descriptors: &[Descriptor]) {
        self.describe(table(queue) + 16 * u64::from(head), descriptors);
        let index = self.index(avail(queue));
        self.put(
            avail(queue) + 4 + 2 * u64::from(index % SIZE),
            &head.to_le_bytes(),
        );
        self.put(avail(queue) + 2, &index.wrapping_add(1).to_le_bytes());
    }

    pub fn notify(&self, queue: u32) {
        self.write(VIRTIO_BASE + 0x50, queue);
    }

    pub fn used_count(&self, queue: u32) -> u16 {
        self.index(used(queue))
    }

    /// The head and the length of a used element.
    pub fn used_element(&self, queue: u32, index: u16) -> [u32; 2] {
        self.memory
            .read_obj(GuestAddress(used(queue) + 4 + 8 * u64::from(index % SIZE)))
            .unwrap()
    }

    /// Waits until all that was offered is used, and returns the last length.
    pub fn drain(&self, queue: u32) -> u32 {
        eventually(|| self.used_count(queue) == self.index(avail(queue)));
        self.used_element(queue, self.used_count(queue).wrapping_sub(1))[1]
    }

    pub fn needs_reset(&self) -> bool {
        self.read(STATUS) & 0x40 != 0
    }
}
