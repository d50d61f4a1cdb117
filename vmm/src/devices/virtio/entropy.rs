//! The entropy device (virtio 1.2, section 5.4), fed by the host's `getrandom`.

use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::device::VirtioInterrupt;
use super::ring::{self, Ring};
use super::{Device, DeviceInfo, Fault, Virtio};
use crate::memory::GuestRam;
use crate::sys::fill_random;
use crate::sys::log::FaultLog;

pub struct Entropy;

impl Entropy {
    pub fn attach(memory: &GuestRam, interrupt: Arc<dyn VirtioInterrupt>) -> Virtio<Self> {
        let info = DeviceInfo {
            id: VIRTIO_ID_RNG,
            features: 0,
            queues: 1,
            config: Vec::new(),
        };
        Virtio::new("the entropy device".into(), info, Self, memory, interrupt)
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
