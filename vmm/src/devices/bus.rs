//! The MMIO bus, which routes the guest's loads and stores to the devices.

use std::ops::Range;
use std::sync::Arc;

use super::load;

/// A device's registers. An access has 1, 2, 4 or 8 bytes.
pub trait BusDevice: Send + Sync {
    /// The bus keeps the `size` low bytes of the result.
    fn read(&self, _offset: u64, _size: usize) -> u64 {
        0
    }

    fn write(&self, _offset: u64, _size: usize, _value: u64) {}
}

/// Ranges of addresses that do not overlap, in ascending order.
#[derive(Default)]
pub struct MmioBus(Vec<(Range<u64>, Arc<dyn BusDevice>)>);

impl MmioBus {
    pub fn insert(&mut self, base: u64, size: u64, device: Arc<dyn BusDevice>) {
        let at = self.0.partition_point(|(range, _)| range.start < base);
        self.0.insert(at, (base..base + size, device));
    }

    fn find(&self, address: u64) -> Option<(&dyn BusDevice, u64)> {
        let (range, device) = self
            .0
            .get(self.0.partition_point(|(range, _)| range.end <= address))?;
        Some((&**device, address.checked_sub(range.start)?))
    }

    /// Serves a guest's load. Returns false if nothing is at the address.
    pub fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let value = self
            .find(address)
            .map(|(device, offset)| device.read(offset, data.len()));
        let bytes = value.into_iter().flat_map(u64::to_le_bytes);
        data.iter_mut().zip(bytes).for_each(|(to, from)| *to = from);
        value.is_some()
    }

    /// Serves a guest's store. Returns false if nothing is at the address.
    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let write =
            |(device, offset): (&dyn BusDevice, _)| device.write(offset, data.len(), load(data, 0));
        self.find(address).map(write).is_some()
    }
}
