//! The virtio-mmio transport, version 2 (virtio 1.2, section 4.2).

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::QueueT;
use vsbi::abi::low_word;

use super::device::{Common, SavedQueue, Virtio, VirtioInterrupt};
use super::slot::Slot;
use super::{Device, DeviceInfo, ring};
use crate::arch::layout::virtio_base;
use crate::devices::bus::BusDevice;
use crate::devices::interrupt::Interrupt;
use crate::devices::{Mismatch, halves, load};
use crate::sys::sync::lock;

pub struct MmioTransport {
    device: Arc<Slot>,
    selectors: Mutex<Selectors>,
    interrupt: Arc<MmioInterrupt>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Selectors {
    device_features_page: u32,
    driver_features_page: u32,
    queue: u32,
}

/// The InterruptStatus register, and the wire that follows it.
pub struct MmioInterrupt {
    ack_register: u64,
    inner: Mutex<(u32, Interrupt)>,
}

/// The state of a device on this transport.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    #[serde(rename = "model")]
    info: DeviceInfo,
    registers: SavedRegisters,
    queues: Vec<SavedQueue>,
    /// See [`super::Device::stale_config`].
    #[serde(default)]
    stale_config: Option<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedRegisters {
    #[serde(flatten)]
    common: Common,
    #[serde(flatten)]
    selectors: Selectors,
    interrupt: u32,
}

pub fn ack_register(slot: u32) -> u64 {
    virtio_base(slot) + u64::from(VIRTIO_MMIO_INTERRUPT_ACK)
}

impl MmioInterrupt {
    pub fn new(slot: u32, wire: Interrupt) -> Self {
        Self {
            ack_register: ack_register(slot),
            inner: Mutex::new((0, wire)),
        }
    }

    /// Clears the `acknowledged` causes, sets the `raised` ones, and returns the status.
    fn update(&self, acknowledged: u32, raised: u32) -> u32 {
        let (status, wire) = &mut *lock(&self.inner);
        let before = *status & !(acknowledged | wire.take_acks(self.ack_register));
        *status = before | raised;
        wire.follow(*status, raised & !before);
        *status
    }
}

impl VirtioInterrupt for MmioInterrupt {
    fn used_buffers(&self) {
        self.update(0, VIRTIO_MMIO_INT_VRING);
    }

    fn config_changed(&self) {
        self.update(0, VIRTIO_MMIO_INT_CONFIG);
    }
}

impl BusDevice for MmioTransport {
    fn read(&self, offset: u64, _: usize) -> u64 {
        let offset = low_word(offset);
        if offset == VIRTIO_MMIO_INTERRUPT_STATUS {
            return self.interrupt.update(0, 0).into();
        }
        let selectors = *lock(&self.selectors);
        self.device.with(|virtio| {
            let ring = virtio.rings.get(selectors.queue as usize);
            u64::from(match offset {
                VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
                VIRTIO_MMIO_VERSION => 2,
                VIRTIO_MMIO_DEVICE_ID => virtio.info.id,
                VIRTIO_MMIO_VENDOR_ID => u32::from_le_bytes(*b"HBRK"),
                VIRTIO_MMIO_DEVICE_FEATURES => {
                    let page = selectors.device_features_page as usize;
                    halves(virtio.info.features).get(page).copied().unwrap_or(0)
                }
                VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |_| ring::SIZE.into()),
                VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(|ring| ring.queue.ready()).into(),
                VIRTIO_MMIO_STATUS => virtio.common.status,
                // All ones means that there is no such shared memory region.
                VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
                VIRTIO_MMIO_CONFIG_GENERATION => virtio.common.config_generation,
                VIRTIO_MMIO_CONFIG.. => {
                    return load(&virtio.info.config, (offset - VIRTIO_MMIO_CONFIG) as usize);
                }
                _ => 0,
            })
        })
    }

    fn write(&self, offset: u64, _: usize, value: u64) {
        let value = low_word(value);
        match low_word(offset) {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.device.with(|virtio| virtio.serve(value as usize)),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupt.update(value, 0),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => lock(&self.selectors).device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => lock(&self.selectors).driver_features_page = value,
            VIRTIO_MMIO_QUEUE_SEL => lock(&self.selectors).queue = value,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(),
            register => {
                let selectors = *lock(&self.selectors);
                let (page, queue) = (selectors.driver_features_page, selectors.queue as usize);
                self.device.with(|virtio| match register {
                    VIRTIO_MMIO_STATUS => virtio.set_status(value),
                    VIRTIO_MMIO_DRIVER_FEATURES => virtio.set_driver_features(page, value),
                    VIRTIO_MMIO_QUEUE_READY => virtio.set_queue_ready(queue, value == 1),
                    _ => lay_out_queue(virtio, queue, register, value),
                });
            }
        }
    }
}

fn lay_out_queue(virtio: &mut Virtio<dyn Device>, index: usize, register: u32, value: u32) {
    let half = Some(value);
    let Some(queue) = virtio.unready_queue(index) else {
        return;
    };
    match register {
        VIRTIO_MMIO_QUEUE_NUM => {
            if let Err(error) = queue.try_set_size(value.try_into().unwrap_or(0)) {
                virtio.fail(&error.into());
            }
        }
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(half, None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, half),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(half, None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, half),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(half, None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, half),
        _ => {}
    }
}

impl MmioTransport {
    pub fn new(device: Arc<Slot>, interrupt: Arc<MmioInterrupt>) -> Self {
        Self {
            device,
            selectors: Mutex::default(),
            interrupt,
        }
    }

    pub fn set_paused(&self, paused: bool) {
        self.interrupt.update(0, 0);
        self.device.with(|virtio| virtio.set_paused(paused));
    }

    pub fn reset(&self) {
        self.device.with(Virtio::reset);
        *lock(&self.selectors) = Selectors::default();
        self.interrupt.update(u32::MAX, 0);
    }

    pub fn save(&self) -> State {
        let (selectors, interrupt) = (*lock(&self.selectors), lock(&self.interrupt.inner).0);
        let save = |ring: &ring::Ring| SavedQueue(ring.queue.state());
        self.device.with(|virtio| State {
            info: virtio.info.clone(),
            registers: SavedRegisters {
                common: virtio.common.clone(),
                selectors,
                interrupt,
            },
            queues: virtio.rings.iter().map(save).collect(),
            stale_config: virtio.device.stale_config(),
        })
    }

    pub fn restore(&self, state: &State) -> Result<(), Mismatch> {
        let (registers, stale) = (&state.registers, state.stale_config.as_ref());
        self.device
            .with(|it| it.restore(&state.info, &registers.common, &state.queues, stale))?;
        *lock(&self.selectors) = registers.selectors;
        self.interrupt.update(u32::MAX, 0);
        lock(&self.interrupt.inner).0 = registers.interrupt;
        Ok(())
    }
}
