//! Routes the guest's loads and stores to the devices.

use super::Devices;
use super::plic::Plic;
use super::virtio::Slot;
use crate::layout::{
    FINISHER_BASE, PAGE_SIZE, PLIC_BASE, PLIC_SIZE, RTC_BASE, UART_BASE, VIRTIO_BASE, VIRTIO_SLOTS,
    VMGENID_BASE, VMGENID_SIZE,
};
use crate::sync::lock;

/// A device, and an offset in its registers.
enum Target<'a> {
    Virtio(&'a Slot, u32),
    Uart(u8),
    Plic(&'a Plic, u64),
    Rtc(u64),
    VmGenId(u8),
    /// It has no state. The hart acts on its [commands](super::finisher::Command).
    Finisher,
}

impl Devices {
    fn decode(&self, address: u64) -> Option<Target<'_>> {
        let within =
            |base: u64, size: u64| address.checked_sub(base).filter(|&offset| offset < size);
        if let Some(offset) = within(VIRTIO_BASE, PAGE_SIZE * u64::from(VIRTIO_SLOTS)) {
            let device = self.virtio.get(usize::try_from(offset / PAGE_SIZE).ok()?)?;
            Some(Target::Virtio(
                device,
                (offset % PAGE_SIZE).try_into().ok()?,
            ))
        } else if let Some(offset) = within(UART_BASE, PAGE_SIZE) {
            offset.try_into().ok().map(Target::Uart)
        } else if let Some(offset) = within(PLIC_BASE, PLIC_SIZE) {
            Some(Target::Plic(self.plic.as_ref()?, offset))
        } else if let Some(offset) = within(VMGENID_BASE, VMGENID_SIZE) {
            offset.try_into().ok().map(Target::VmGenId)
        } else if within(FINISHER_BASE, PAGE_SIZE).is_some() {
            Some(Target::Finisher)
        } else {
            within(RTC_BASE, PAGE_SIZE).map(Target::Rtc)
        }
    }

    /// Serves a guest's load. Returns false if nothing is at the address.
    pub fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let value: u64 = match self.decode(address) {
            Some(Target::Virtio(device, offset)) => device.with(|mmio| mmio.read(offset)),
            Some(Target::Uart(offset)) => lock(&self.uart).read(offset).into(),
            Some(Target::Plic(plic, offset)) => plic.read(offset).into(),
            Some(Target::Rtc(offset)) => lock(&self.rtc).read(offset).into(),
            Some(Target::VmGenId(offset)) => self.vmgenid.read(offset),
            Some(Target::Finisher) => 0,
            None => return false,
        };
        data.iter_mut()
            .zip(value.to_le_bytes())
            .for_each(|(to, from)| *to = from);
        true
    }

    /// Serves a guest's store. Returns false if nothing is at the address.
    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let value = data
            .iter()
            .take(4)
            .rfold(0, |value, &byte| value << 8 | u32::from(byte));
        match self.decode(address) {
            Some(Target::Virtio(device, offset)) => device.with(|mmio| mmio.write(offset, value)),
            Some(Target::Uart(offset)) => lock(&self.uart).write(offset, value.to_le_bytes()[0]),
            Some(Target::Plic(plic, offset)) => plic.write(offset, value),
            Some(Target::Rtc(offset)) => lock(&self.rtc).write(offset, value),
            Some(Target::VmGenId(_) | Target::Finisher) => {}
            None => return false,
        }
        true
    }
}
