//! The guest's devices, as the rest of the VM sees them.
//!
//! Each device sits behind a lock of its own, which is never held across anything slow. So an
//! access, a pause and a reset all finish promptly, whatever the host's disks are doing.

mod bus;
mod console;
pub mod finisher;
mod interrupt;
mod plic;
mod rtc;
mod setup;
#[cfg(test)]
pub(crate) mod tests;
mod virtio;
mod vmgenid;

use std::fmt::Display;
use std::sync::{Arc, Mutex};

use event_manager::MutEventSubscriber;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vmm_sys_util::eventfd::EventFd;

pub use self::bus::{BusDevice, MmioBus};
use self::console::Uart;
pub use self::interrupt::IrqChip;
use self::plic::Plic;
use self::rtc::Rtc;
pub use self::setup::{Error, Wiring};
use self::virtio::Slot;
pub use self::virtio::block::{Comparison, DiskError, DiskHandle, Drain, Stamp, WriteCheck};
use self::virtio::mmio::MmioTransport;
pub use self::virtio::net::TapError;
use self::virtio::net::{self, Net};
pub use self::vmgenid::VmGenId;
use crate::arch::layout::{VIRTIO_SLOTS, virtio_base};
use crate::sys::output::Output;
use crate::sys::sync::lock;
use crate::sys::watch::watch;

/// Saved state does not fit a device.
#[derive(Debug, thiserror::Error)]
#[error("{device} does not fit the snapshot: its {what} is {saved} there, and {ours} here")]
pub struct Mismatch {
    device: String,
    what: &'static str,
    saved: String,
    ours: String,
}

impl Mismatch {
    fn new(device: &str, what: &'static str, saved: impl Display, ours: impl Display) -> Self {
        Self {
            device: device.into(),
            what,
            saved: saved.to_string(),
            ours: ours.to_string(),
        }
    }

    fn compare<T: Display + PartialEq>(
        device: &str,
        what: &'static str,
        saved: T,
        ours: T,
    ) -> Result<(), Self> {
        (saved == ours)
            .then_some(())
            .ok_or_else(|| Self::new(device, what, saved, ours))
    }
}

/// The state of every device, for a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicesState {
    plic: Option<plic::State>,
    uart: console::State,
    rtc: rtc::State,
    virtio: Vec<virtio::mmio::State>,
    #[serde(default)]
    vmgenid: vmgenid::State,
}

impl DevicesState {
    /// The harts that have enabled an interrupt at the PLIC.
    pub fn plic_targets(&self, irq: u32) -> Vec<usize> {
        self.plic
            .iter()
            .flat_map(|plic| plic.targets(irq))
            .collect()
    }
}

pub struct Devices {
    pub bus: MmioBus,
    plic: Option<Arc<Plic>>,
    console: Output,
    uart: Arc<Mutex<Uart>>,
    rtc: Arc<Mutex<Rtc>>,
    vmgenid: Arc<VmGenId>,
    /// By slot: the disks, the network devices, and entropy.
    virtio: Vec<Arc<MmioTransport>>,
    disks: Vec<DiskHandle>,
    drain: Arc<Drain>,
    networks: Vec<Network>,
}

/// The network device in a slot.
struct Network {
    slot: u32,
    device: Arc<Slot<Net>>,
    ioeventfd: Arc<EventFd>,
}

impl Devices {
    /// Where the guest's console output goes.
    pub fn console(&self) -> &Output {
        &self.console
    }

    /// Takes what console input is waiting, and returns its length.
    pub fn console_read(&self, buffer: &mut [u8]) -> usize {
        let mut uart = lock(&self.uart);
        buffer
            .iter_mut()
            .map_while(|slot| uart.take().map(|byte| *slot = byte))
            .count()
    }

    /// What the main loop must run for the devices.
    pub fn subscribers(&self) -> Vec<Box<dyn MutEventSubscriber>> {
        let (uart, rtc) = (self.uart.clone(), self.rtc.clone());
        let (stdin, timer) = (lock(&uart).input.descriptors(), lock(&rtc).descriptor());
        let mut subscribers = vec![watch(timer, move || lock(&rtc).update())];
        subscribers.extend(stdin.into_iter().map(|fd| {
            let uart = uart.clone();
            watch(fd, move || {
                let mut uart = lock(&uart);
                uart.input.fill();
                uart.update();
            })
        }));
        subscribers
    }

    /// Starts the networks' threads. Call it once, inside the sandbox, so that they inherit it.
    pub fn start(&self) {
        for network in &self.networks {
            net::spawn(network.device.clone());
        }
    }

    /// Four-byte stores that KVM may turn into an event instead of an exit: address and value.
    pub fn ioeventfds(&self) -> Vec<(u64, u32, &EventFd)> {
        let [transmit, _] = halves(net::TRANSMIT as u64);
        let notify = |slot| virtio_base(slot) + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY);
        self.networks
            .iter()
            .map(|network| (notify(network.slot), transmit, &*network.ioeventfd))
            .collect()
    }

    /// The registers whose stores KVM may coalesce: see [`IrqChip::take_acks`]. The last device,
    /// entropy, is in every VM and seldom used, so it is not worth the set-up.
    pub fn ack_registers(&self) -> Vec<u64> {
        (0..self.virtio_slots() - 1)
            .map(virtio::mmio::ack_register)
            .collect()
    }

    /// The disks, in slot order.
    pub fn disks(&self) -> &[DiskHandle] {
        &self.disks
    }

    /// The disk writes that a reset has overtaken.
    pub fn drain(&self) -> &Drain {
        &self.drain
    }

    /// Sets or removes the check that every disk makes before it writes.
    pub fn check_writes(&self, check: Option<&WriteCheck>) {
        for disk in &self.disks {
            disk.device
                .with(|virtio| virtio.check_writes(check.cloned()));
        }
    }

    pub fn vmgenid(&self) -> &VmGenId {
        &self.vmgenid
    }

    /// The number of virtio-mmio slots in use.
    pub fn virtio_slots(&self) -> u32 {
        self.virtio.len().try_into().unwrap_or(VIRTIO_SLOTS)
    }

    /// Stops the devices at once: until [`Devices::resume`], they change neither guest memory
    /// nor interrupts. The harts must have stopped. A disk may still finish one system call.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    pub fn resume(&self) {
        self.set_paused(false);
        self.vmgenid.resume();
    }

    fn set_paused(&self, paused: bool) {
        lock(&self.uart).set_paused(paused);
        lock(&self.rtc).set_paused(paused);
        self.virtio.iter().for_each(|it| it.set_paused(paused));
    }

    /// Returns every device to its power-on state and lowers its line. Paused devices stay so.
    /// Guest memory is free for other uses only once the [`Drain`] is over.
    pub fn reset(&self) {
        lock(&self.uart).reset();
        lock(&self.rtc).reset();
        self.vmgenid.reset();
        self.virtio.iter().for_each(|it| it.reset());
        self.plic.iter().for_each(|plic| plic.reset());
    }

    /// The state of paused devices. A disk request in flight is served again after a restore.
    pub fn save(&self) -> DevicesState {
        DevicesState {
            plic: self.plic.as_ref().map(|plic| plic.save()),
            uart: lock(&self.uart).save(),
            rtc: lock(&self.rtc).state.clone(),
            vmgenid: self.vmgenid.save(),
            virtio: self.virtio.iter().map(|it| it.save()).collect(),
        }
    }

    /// Gives paused devices a saved state. They raise their lines as they resume.
    pub fn restore(&self, state: &DevicesState) -> Result<(), Mismatch> {
        let (saved, ours) = (state.virtio.len(), self.virtio.len());
        Mismatch::compare("the VM", "number of virtio devices", saved, ours)?;
        let name = |is_plic| if is_plic { "a PLIC" } else { "an APLIC" };
        let [saved, ours] = [state.plic.is_some(), self.plic.is_some()].map(name);
        Mismatch::compare("the VM", "interrupt controller", saved, ours)?;
        if let Some((plic, state)) = self.plic.as_ref().zip(state.plic.as_ref()) {
            plic.restore(state)?;
        }
        self.vmgenid.restore(&state.vmgenid);
        lock(&self.uart).restore(&state.uart)?;
        lock(&self.rtc).state = state.rtc.clone();
        self.virtio
            .iter()
            .zip(&state.virtio)
            .try_for_each(|(transport, state)| transport.restore(state))
    }
}

/// The lower and the upper half of a value.
#[expect(clippy::cast_possible_truncation, reason = "that is the purpose")]
fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// The eight bytes at `offset`, as a guest loads them. Those past the end are zero.
fn load(bytes: &[u8], offset: usize) -> u64 {
    let bytes = bytes.iter().skip(offset).take(8);
    bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte))
}
