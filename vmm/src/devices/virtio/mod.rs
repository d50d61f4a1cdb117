//! Virtio 1.2 devices, on the MMIO transport with split queues.
//!
//! A device looks at the oldest request of a queue, and removes it only as it completes it. So
//! whatever is in flight is still in the guest's ring, and devices have no state to save.

pub mod block;
mod buffers;
pub mod entropy;
mod mmio;
pub mod net;
mod ram;
mod ring;
mod slot;

pub use self::mmio::{Mmio, State};
use self::ring::Ring;
pub use self::slot::Slot;
use crate::log::FaultLog;

/// What a driver can learn of a device. It never changes.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Model {
    id: u32,
    /// The device's own features. The transport adds its.
    features: u64,
    queues: usize,
    config: Vec<u8>,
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
