//! The entropy device (virtio 1.2, section 5.4), fed by the host's `getrandom`.

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemoryMmap;

use super::ring::{self, Ring};
use super::{Device, Fault, Mmio, Model};
use crate::devices::fill_random;
use crate::devices::irq::Line;
use crate::log::FaultLog;

pub struct Entropy;

impl Entropy {
    pub fn attach(memory: &GuestMemoryMmap, line: Line) -> Mmio<Self> {
        let model = Model {
            id: VIRTIO_ID_RNG,
            features: 0,
            queues: 1,
            config: Vec::new(),
        };
        Mmio::new("the entropy device".into(), model, Self, memory, line)
    }
}

impl Device for Entropy {
    fn serve(&mut self, queue: usize, rings: &mut [Ring], _: &FaultLog) -> Result<(), Fault> {
        let ring = &mut rings[queue];
        // Nothing is shown to the driver until the end, so it cannot keep this loop fed.
        for _ in 0..=ring::SIZE {
            if !ring.peek()? {
                return ring.publish();
            }
            // A device may fill less than the buffer, and this much never comes up short.
            let mut bytes = [0; 256];
            let wanted = ring.writable.len().min(bytes.len());
            let count = fill_random(&mut bytes[..wanted]);
            ring.writable.write(&bytes[..count]);
            ring.stage(count)?;
        }
        Err(Fault::Protocol(
            "more buffers are available than the queue holds",
        ))
    }
}
