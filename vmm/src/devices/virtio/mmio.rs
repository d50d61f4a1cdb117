//! The virtio-mmio transport, version 2 (virtio 1.2, section 4.2).

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FAILED as FAILED,
    VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};
use vm_memory::GuestMemoryMmap;

use super::ring::{self, Ring};
use super::{Device, Fault, Model, mask};
use crate::devices::irq::Line;
use crate::devices::{Mismatch, halves, load};
use crate::log::FaultLog;

const FEATURES: u64 = mask(&[
    VIRTIO_F_VERSION_1,
    VIRTIO_RING_F_EVENT_IDX,
    VIRTIO_RING_F_INDIRECT_DESC,
]);

/// A device, with the registers and the queues through which a driver sees it.
pub struct Mmio<D: ?Sized> {
    name: String,
    model: Model,
    registers: Registers,
    rings: Vec<Ring>,
    line: Line,
    log: FaultLog,
    paused: bool,
    pub(super) device: D,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_page: u32,
    driver_features_page: u32,
    driver_features: u64,
    queue: u32,
    interrupt: u32,
    #[serde(default)]
    config_generation: u32,
    /// The configuration has changed, and the driver is to hear of it as the device resumes.
    #[serde(default)]
    config_changed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

/// The state of a virtio device.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    model: Model,
    registers: Registers,
    queues: Vec<SavedQueue>,
    /// See [`Device::stale_config`].
    #[serde(default)]
    stale_config: Option<Vec<u8>>,
}

impl<D: Device> Mmio<D> {
    pub(super) fn new(
        name: String,
        mut model: Model,
        device: D,
        memory: &GuestMemoryMmap,
        line: Line,
    ) -> Self {
        model.features |= FEATURES;
        let rings = (0..model.queues).map(|_| Ring::new(memory)).collect();
        let log = FaultLog::new(format!("{name}: "));
        Self {
            name,
            model,
            registers: Registers::default(),
            rings,
            line,
            log,
            paused: false,
            device,
        }
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    /// Reads the eight bytes at `offset`, of which the bus keeps those that were asked for.
    pub fn read(&mut self, offset: u32) -> u64 {
        if offset == VIRTIO_MMIO_INTERRUPT_STATUS {
            self.acknowledge(0);
        }
        let registers = &self.registers;
        let ring = self.rings.get(registers.queue as usize);
        u64::from(match offset {
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt,
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.model.id,
            VIRTIO_MMIO_VENDOR_ID => u32::from_le_bytes(*b"HBRK"),
            VIRTIO_MMIO_DEVICE_FEATURES => {
                let page = registers.device_features_page as usize;
                halves(self.model.features).get(page).copied().unwrap_or(0)
            }
            VIRTIO_MMIO_QUEUE_NUM_MAX => ring.map_or(0, |_| ring::SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => ring.is_some_and(|ring| ring.queue.ready()).into(),
            VIRTIO_MMIO_STATUS => registers.status,
            // All ones means that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW..=VIRTIO_MMIO_SHM_BASE_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => registers.config_generation,
            VIRTIO_MMIO_CONFIG.. => {
                return load(&self.model.config, (offset - VIRTIO_MMIO_CONFIG) as usize);
            }
            _ => 0,
        })
    }

    pub fn write(&mut self, offset: u32, value: u32) {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.serve(value as usize),
            VIRTIO_MMIO_INTERRUPT_ACK => self.acknowledge(value),
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_page = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                if registers.status & FEATURES_OK == 0 && registers.driver_features_page < 2 {
                    let shift = 32 * registers.driver_features_page;
                    registers.driver_features &= !(u64::from(u32::MAX) << shift);
                    registers.driver_features |= u64::from(value) << shift;
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue = value,
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => {
                if let Err(fault) = self.configure_queue(offset, value) {
                    self.fail(&fault);
                }
            }
        }
    }

    fn configure_queue(&mut self, offset: u32, value: u32) -> Result<(), Fault> {
        let Some(ring) = self.rings.get_mut(self.registers.queue as usize) else {
            return Ok(());
        };
        let queue = &mut ring.queue;
        match offset {
            VIRTIO_MMIO_QUEUE_READY => {
                let features = self.registers.driver_features;
                queue.set_event_idx(features & mask(&[VIRTIO_RING_F_EVENT_IDX]) != 0);
                queue.set_ready(value == 1);
                if value != 1 {
                    // The driver is about to free the buffers of any request in flight.
                    self.device.reset();
                } else if !ring.is_valid() {
                    ring.queue.set_ready(false);
                    return Err(Fault::Protocol("a queue is not in RAM"));
                }
            }
            // What was checked as the queue became ready must stay true.
            _ if queue.ready() => {}
            VIRTIO_MMIO_QUEUE_NUM => queue.try_set_size(value.try_into().unwrap_or(0))?,
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
        Ok(())
    }

    fn set_status(&mut self, mut status: u32) {
        if status == 0 {
            return self.reset();
        }
        let features = self.registers.driver_features;
        if features & !self.model.features != 0 || features & mask(&[VIRTIO_F_VERSION_1]) == 0 {
            status &= !FEATURES_OK;
        }
        let was_live = self.is_live();
        // Only a reset clears a bit.
        self.registers.status |= status & !NEEDS_RESET;
        if self.is_live() && !was_live {
            self.device.activate(features, &self.log);
            self.serve_all();
        }
    }

    fn is_live(&self) -> bool {
        const LIVE: u32 = FEATURES_OK | DRIVER_OK;
        self.registers.status & (LIVE | FAILED | NEEDS_RESET) == LIVE
    }

    /// Lets the device work on a queue, and interrupts the guest if it asked for that.
    pub fn serve(&mut self, queue: usize) {
        if self.paused || !self.is_live() || queue >= self.rings.len() {
            return;
        }
        if let Err(fault) = self.try_serve(queue) {
            self.fail(&fault);
        }
    }

    fn try_serve(&mut self, queue: usize) -> Result<(), Fault> {
        let served = self.device.serve(queue, &mut self.rings, &self.log);
        let mut wanted = false;
        for ring in &mut self.rings {
            wanted |= ring.wants_interrupt()?;
        }
        if wanted {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        served
    }

    fn serve_all(&mut self) {
        (0..self.rings.len()).for_each(|queue| self.serve(queue));
    }

    #[cold]
    fn fail(&mut self, fault: &Fault) {
        self.log
            .report(format_args!("stopped until the guest resets it: {fault}"));
        self.registers.status |= NEEDS_RESET;
        if self.registers.status & DRIVER_OK != 0 {
            self.interrupt(VIRTIO_MMIO_INT_CONFIG);
        }
    }

    fn interrupt(&mut self, cause: u32) {
        let before = self.registers.interrupt & !self.line.take_acks();
        self.registers.interrupt = before | cause;
        self.line.follow(before | cause, cause & !before);
    }

    fn acknowledge(&mut self, causes: u32) {
        self.registers.interrupt &= !(causes | self.line.take_acks());
        self.line.follow(self.registers.interrupt, 0);
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.acknowledge(0);
        if !paused {
            if std::mem::take(&mut self.registers.config_changed) && self.is_live() {
                self.interrupt(VIRTIO_MMIO_INT_CONFIG);
            }
            self.serve_all();
        }
    }

    pub fn reset(&mut self) {
        self.registers = Registers::default();
        self.rings.iter_mut().for_each(Ring::reset);
        self.device.reset();
        self.acknowledge(0);
    }

    pub fn save(&self) -> State {
        let queues = self
            .rings
            .iter()
            .map(|ring| SavedQueue(ring.queue.state()))
            .collect();
        State {
            model: self.model.clone(),
            registers: self.registers.clone(),
            queues,
            stale_config: self.device.stale_config(),
        }
    }

    pub fn restore(&mut self, state: &State) -> Result<(), Mismatch> {
        let properties = state
            .model
            .properties()
            .into_iter()
            .zip(self.model.properties());
        for ((what, saved), (_, ours)) in properties {
            Mismatch::compare(&self.name, what, saved, ours)?;
        }
        self.reset();
        for (ring, SavedQueue(saved)) in self.rings.iter_mut().zip(&state.queues) {
            let unfit = || {
                let ours = format_args!("limited to {} entries in RAM", ring::SIZE);
                Mismatch::new(&self.name, "queue", format_args!("{saved:?}"), ours)
            };
            ring.queue = Queue::try_from(*saved).map_err(|_| unfit())?;
            if saved.max_size != ring::SIZE || saved.ready && !ring.is_valid() {
                ring.reset();
                return Err(unfit());
            }
        }
        self.registers = state.registers.clone();
        if state.model.config != self.model.config {
            self.registers.config_generation = self.registers.config_generation.wrapping_add(1);
            self.registers.config_changed = true;
        }
        let known = state.stale_config.as_ref().unwrap_or(&state.model.config);
        if *known != self.model.config && self.registers.status != 0 {
            self.device.set_stale_config(known);
        }
        if self.is_live() {
            self.device
                .activate(self.registers.driver_features, &self.log);
        }
        Ok(())
    }
}
