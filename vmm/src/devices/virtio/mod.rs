//! Virtio 1.2 devices, with split queues, and the transport through which a driver sees them.
//!
//! A device looks at the oldest request of a queue, and removes it only as it completes it. So
//! whatever is in flight is still in the guest's ring, and devices have no state to save.

pub mod block;
mod buffers;
mod device;
pub mod entropy;
pub mod mmio;
pub mod net;
mod ring;
mod slot;

use virtio_bindings::virtio_blk::VIRTIO_BLK_F_RO;
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_NET, VIRTIO_ID_RNG};

pub use self::device::Virtio;
use self::ring::Ring;
pub use self::slot::Slot;
use crate::sys::log::FaultLog;

/// What a driver can learn of a device. Only a MAC address may differ after a restore.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct DeviceInfo {
    id: u32,
    /// The device's own features. The transport adds its.
    features: u64,
    queues: usize,
    config: Vec<u8>,
}

impl DeviceInfo {
    /// All that must be the same after a restore, as an error names it.
    fn properties(&self) -> [(&'static str, String); 5] {
        let kind = match self.id {
            VIRTIO_ID_BLOCK if self.features & mask(&[VIRTIO_BLK_F_RO]) != 0 => {
                "a read-only disk".into()
            }
            VIRTIO_ID_BLOCK => "a writable disk".into(),
            VIRTIO_ID_NET => "a network device".into(),
            VIRTIO_ID_RNG => "an entropy device".into(),
            id => format!("virtio device {id}"),
        };
        let sectors = (self.id == VIRTIO_ID_BLOCK).then(|| super::load(&self.config, 0));
        let config = match self.id {
            VIRTIO_ID_NET => format!("{} bytes", self.config.len()),
            _ => format!("{:02x?}", &self.config[..self.config.len().min(32)]),
        };
        [
            ("kind", kind),
            ("size", format!("{} sectors", sectors.unwrap_or(0))),
            ("feature set", format!("{:#x}", self.features)),
            ("number of queues", self.queues.to_string()),
            ("configuration", config),
        ]
    }
}

/// A driver's breach of the specification. It stops the device until the driver resets it.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("{0}")]
    Protocol(&'static str),
    #[error("a buffer of {len} bytes at {address:#x} is not in RAM")]
    Buffer { address: u64, len: u32 },
    #[error("{0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("{0}")]
    Memory(#[from] vm_memory::GuestMemoryError),
}

/// The part of a device that is not transport. No method may block.
pub trait Device: Send {
    /// The driver is ready, and has accepted `features`.
    fn activate(&mut self, _features: u64, _log: &FaultLog) {}

    /// Does a bounded amount of the work that waits in `rings[queue]`, and arranges to be
    /// called again for the rest.
    fn serve(&mut self, queue: usize, rings: &mut [Ring], log: &FaultLog) -> Result<(), Fault>;

    /// Forgets whatever is in flight.
    fn reset(&mut self) {}

    /// The configuration that the driver still goes by, if the device has another.
    fn stale_config(&self) -> Option<Vec<u8>> {
        None
    }

    /// The driver of a restored guest goes by this other configuration, until its next reset.
    fn set_stale_config(&mut self, _config: &[u8]) {}

    /// A thread that has been given work, once.
    fn thread_to_wake(&mut self) -> Option<std::thread::Thread> {
        None
    }
}

/// The mask of some feature bits.
const fn mask(mut bits: &[u32]) -> u64 {
    let mut mask = 0;
    while let [bit, rest @ ..] = bits {
        (mask, bits) = (mask | 1 << *bit, rest);
    }
    mask
}
