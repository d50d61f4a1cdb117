//! What every virtio device has, whatever its transport: its status, features and queues
//! (virtio 1.2, chapter 2).

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FAILED as FAILED,
    VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

use super::ring::{self, Ring};
use super::{Device, DeviceInfo, Fault, mask};
use crate::devices::Mismatch;
use crate::memory::GuestRam;
use crate::sys::log::FaultLog;

const FEATURES: u64 = mask(&[
    VIRTIO_F_VERSION_1,
    VIRTIO_RING_F_EVENT_IDX,
    VIRTIO_RING_F_INDIRECT_DESC,
]);

/// How a transport interrupts the driver.
pub trait VirtioInterrupt: Send + Sync {
    fn used_buffers(&self);
    fn config_changed(&self);
}

pub struct Virtio<D: ?Sized> {
    name: String,
    pub(super) info: DeviceInfo,
    pub(super) common: Common,
    pub(super) rings: Vec<Ring>,
    interrupt: Arc<dyn VirtioInterrupt>,
    log: FaultLog,
    paused: bool,
    pub(super) device: D,
}

/// The fields that every transport shows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Common {
    pub status: u32,
    driver_features: u64,
    #[serde(default)]
    pub config_generation: u32,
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
pub struct SavedQueue(#[serde(with = "QueueFields")] pub QueueState);

impl<D: Device> Virtio<D> {
    pub(super) fn new(
        name: String,
        mut info: DeviceInfo,
        device: D,
        memory: &GuestRam,
        interrupt: Arc<dyn VirtioInterrupt>,
    ) -> Self {
        info.features |= FEATURES;
        Self {
            rings: (0..info.queues).map(|_| Ring::new(memory)).collect(),
            log: FaultLog::new(format!("{name}: ")),
            common: Common::default(),
            paused: false,
            name,
            info,
            interrupt,
            device,
        }
    }
}

impl<D: Device + ?Sized> Virtio<D> {
    /// Sets 32 of the driver's features, until it has said that they are complete.
    pub fn set_driver_features(&mut self, page: u32, value: u32) {
        if self.common.status & FEATURES_OK == 0 && page < 2 {
            self.common.driver_features &= !(u64::from(u32::MAX) << (32 * page));
            self.common.driver_features |= u64::from(value) << (32 * page);
        }
    }

    /// A queue whose layout may change. What was checked as it became ready must stay true.
    pub fn unready_queue(&mut self, queue: usize) -> Option<&mut Queue> {
        Some(&mut self.rings.get_mut(queue)?.queue).filter(|queue| !queue.ready())
    }

    pub fn set_queue_ready(&mut self, queue: usize, ready: bool) {
        let Some(ring) = self.rings.get_mut(queue) else {
            return;
        };
        ring.queue
            .set_event_idx(self.common.driver_features & mask(&[VIRTIO_RING_F_EVENT_IDX]) != 0);
        ring.queue.set_ready(ready);
        if !ready {
            // The driver is about to free the buffers of any request in flight.
            self.device.reset();
        } else if !ring.is_valid() {
            ring.queue.set_ready(false);
            self.fail(&Fault::Protocol("a queue is not in RAM"));
        }
    }

    /// A status of 0 is the transport's to handle, with a reset.
    pub fn set_status(&mut self, mut status: u32) {
        let features = self.common.driver_features;
        if features & !self.info.features != 0 || features & mask(&[VIRTIO_F_VERSION_1]) == 0 {
            status &= !FEATURES_OK;
        }
        let was_live = self.is_live();
        // Only a reset clears a bit.
        self.common.status |= status & !NEEDS_RESET;
        if self.is_live() && !was_live {
            self.device.activate(features, &self.log);
            self.serve_all();
        }
    }

    fn is_live(&self) -> bool {
        const LIVE: u32 = FEATURES_OK | DRIVER_OK;
        self.common.status & (LIVE | FAILED | NEEDS_RESET) == LIVE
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
            self.interrupt.used_buffers();
        }
        served
    }

    fn serve_all(&mut self) {
        (0..self.rings.len()).for_each(|queue| self.serve(queue));
    }

    #[cold]
    pub fn fail(&mut self, fault: &Fault) {
        self.log
            .report(format_args!("stopped until the guest resets it: {fault}"));
        self.common.status |= NEEDS_RESET;
        if self.common.status & DRIVER_OK != 0 {
            self.interrupt.config_changed();
        }
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        if !paused {
            if std::mem::take(&mut self.common.config_changed) && self.is_live() {
                self.interrupt.config_changed();
            }
            self.serve_all();
        }
    }

    pub fn reset(&mut self) {
        self.common = Common::default();
        self.rings.iter_mut().for_each(Ring::reset);
        self.device.reset();
    }

    pub fn restore(
        &mut self,
        saved: &DeviceInfo,
        common: &Common,
        queues: &[SavedQueue],
        stale_config: Option<&Vec<u8>>,
    ) -> Result<(), Mismatch> {
        let properties = saved.properties().into_iter().zip(self.info.properties());
        for ((what, saved), (_, ours)) in properties {
            Mismatch::compare(&self.name, what, saved, ours)?;
        }
        self.reset();
        for (ring, SavedQueue(saved)) in self.rings.iter_mut().zip(queues) {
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
        self.common = common.clone();
        if saved.config != self.info.config {
            self.common.config_generation = self.common.config_generation.wrapping_add(1);
            self.common.config_changed = true;
        }
        let known = stale_config.unwrap_or(&saved.config);
        if *known != self.info.config && self.common.status != 0 {
            self.device.set_stale_config(known);
        }
        if self.is_live() {
            self.device.activate(self.common.driver_features, &self.log);
        }
        Ok(())
    }
}
