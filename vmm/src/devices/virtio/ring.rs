//! One virtqueue, served strictly in order.

use std::num::Wrapping;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress};

use super::Fault;
use super::buffers::Buffers;
use crate::memory::GuestRam;

/// The size of every queue, which is also the longest chain that a driver may build.
pub const SIZE: u16 = 256;

pub struct Ring {
    pub queue: Queue,
    memory: GuestRam,
    /// The buffers of the chain that was last looked at.
    pub readable: Buffers,
    pub writable: Buffers,
    head: u16,
    /// Chains that are finished, but not yet shown to the driver.
    staged: u16,
    /// Chains shown to the driver since an interrupt was last considered.
    shown: u16,
}

impl Ring {
    pub fn new(memory: &GuestRam) -> Self {
        Self {
            queue: Queue::new(SIZE).unwrap_or_default(),
            memory: memory.clone(),
            readable: Buffers::new(memory.clone()),
            writable: Buffers::new(memory.clone()),
            head: 0,
            staged: 0,
            shown: 0,
        }
    }

    pub fn reset(&mut self) {
        self.queue.reset();
        (self.staged, self.shown) = (0, 0);
    }

    /// Whether the driver has put all three parts of the queue in RAM.
    pub fn is_valid(&self) -> bool {
        self.queue.is_valid(&self.memory)
    }

    /// Loads the oldest unfinished chain. If there is none, asks to be notified of the next.
    pub fn peek(&mut self) -> Result<bool, Fault> {
        if !self.queue.ready() {
            return Ok(false);
        }
        let position = self.queue.next_used().wrapping_add(self.staged);
        self.queue.set_next_avail(position);
        let mut chain = self.queue.iter(&self.memory)?.next();
        if chain.is_none() && self.queue.enable_notification(&self.memory)? {
            chain = self.queue.iter(&self.memory)?.next();
        }
        let Some(chain) = chain else { return Ok(false) };
        self.head = chain.head_index();
        self.readable.clear();
        self.writable.clear();
        for descriptor in chain.take(SIZE.into()) {
            if descriptor.is_write_only() {
                self.writable.push(descriptor.addr(), descriptor.len())?;
            } else if self.writable.len() == 0 {
                self.readable.push(descriptor.addr(), descriptor.len())?;
            } else {
                return Err(Fault::Protocol("a readable buffer follows a writable one"));
            }
            if !descriptor.has_next() {
                return Ok(true);
            }
        }
        // virtio-queue ends a broken chain early, and does not say why.
        Err(Fault::Protocol(
            "a descriptor chain loops, is too long or leaves its table",
        ))
    }

    /// Finishes the chain that was last looked at, having written `len` bytes to it.
    ///
    /// virtio-queue's `add_used` would show it at once, and the buffers of a merged frame must
    /// appear together.
    pub fn stage(&mut self, len: usize) -> Result<(), Fault> {
        let slot = self.queue.next_used().wrapping_add(self.staged) & (self.queue.size() - 1);
        let element = self.queue.used_ring() + 4 + 8 * u64::from(slot);
        let [len, _] = crate::devices::halves(len as u64);
        for (value, at) in [(self.head.into(), element), (len, element + 4)] {
            (self.memory).store(value, GuestAddress(at), Relaxed)?;
        }
        self.staged += 1;
        Ok(())
    }

    /// Makes the staged chains unfinished again.
    pub fn unstage(&mut self) {
        self.staged = 0;
    }

    /// Shows the staged chains to the driver.
    pub fn publish(&mut self) -> Result<(), Fault> {
        // The queue may not be ready, and its memory is then not ours (4.2.2.1).
        if self.staged == 0 {
            return Ok(());
        }
        let used = self.queue.next_used().wrapping_add(self.staged);
        self.queue.set_next_used(used);
        self.shown = self.shown.saturating_add(std::mem::take(&mut self.staged));
        let index = GuestAddress(self.queue.used_ring() + 2);
        Ok(self.memory.store(used, index, Release)?)
    }

    pub fn complete(&mut self, len: usize) -> Result<(), Fault> {
        self.stage(len)?;
        self.publish()
    }

    /// Whether the driver wants an interrupt for what it has been shown (virtio 1.2, 2.7.7).
    pub fn wants_interrupt(&mut self) -> Result<bool, Fault> {
        let shown = std::mem::take(&mut self.shown);
        if shown == 0 {
            return Ok(false);
        }
        fence(SeqCst);
        let avail = self.queue.avail_ring();
        let load = |address| self.memory.load::<u16>(GuestAddress(address), Relaxed);
        if self.queue.event_idx_enabled() {
            let event = load(avail + 4 + 2 * u64::from(self.queue.size()))?;
            Ok((Wrapping(self.queue.next_used()) - Wrapping(event) - Wrapping(1)).0 < shown)
        } else {
            Ok(u32::from(load(avail)?) & VRING_AVAIL_F_NO_INTERRUPT == 0)
        }
    }
}
