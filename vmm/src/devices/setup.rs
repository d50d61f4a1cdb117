//! From the user's options to a set of devices.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use vm_memory::GuestMemoryMmap;

use super::console::{self, Uart};
use super::irq::{Controller, Interrupts};
use super::plic::Plic;
use super::rtc::Rtc;
use super::virtio::Slot;
use super::virtio::block::{Block, DiskError, DiskHandle, DiskOption};
use super::virtio::entropy::Entropy;
use super::virtio::net::{self, Net, NetOption, TapError};
use super::{Devices, Drain, Network, VmGenId};
use crate::layout::{RTC_IRQ, UART_IRQ, VIRTIO_SLOTS, VMGENID_IRQ, virtio_irq};
use crate::{endpoint, output_file};

// The options of `hartbreak run` that choose devices.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOptions {
    /// Attach a raw image or a block device; repeat for more (vda, vdb, ...). With --restore, a
    /// further ,unchanged vouches for a block device that is too large to check
    #[arg(long, value_name = "FILE[,ro]")]
    pub disk: Vec<DiskOption>,
    /// Attach a network device to an existing tap interface; repeat for more
    #[arg(long, value_name = "tap=NAME[,mac=ADDRESS]")]
    pub net: Vec<NetOption>,
    /// Append the console to this file, and leave the terminal alone [default: stdio]
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::output))]
    pub serial: Option<PathBuf>,
}

/// How devices reach the rest of the VM.
pub struct Wiring {
    /// The number of harts.
    pub harts: usize,
    /// Whether the VM uses our PLIC, and not KVM's AIA.
    pub plic: bool,
    /// The way to the guest's interrupts.
    pub interrupts: Arc<dyn Interrupts>,
    /// Called when the user types the escape sequence. It must not call back into the devices.
    pub quit: Box<dyn Fn() + Send + Sync>,
}

/// Why a device cannot be set up.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it all")]
pub enum Error {
    #[error(transparent)]
    Serial(output_file::Error),
    #[error("cannot set up the console: {0}; --serial FILE logs it instead")]
    Console(io::Error),
    #[error("cannot use the disk {path:?}: {source}")]
    Disk { path: PathBuf, source: DiskError },
    #[error("cannot use the tap {name:?}: {source}")]
    Tap { name: String, source: TapError },
    #[error("a VM takes at most {} disks and network devices together; attach fewer", VIRTIO_SLOTS - 1)]
    TooMany,
    #[error("cannot set up the clock: {0}")]
    Clock(io::Error),
    #[error("cannot draw a generation ID: {0}")]
    GenerationId(io::Error),
}

impl Devices {
    /// Opens the host's end of each device.
    pub fn new(
        options: &DeviceOptions,
        memory: GuestMemoryMmap,
        wiring: Wiring,
    ) -> Result<Self, Error> {
        Self::with_taps(options, memory, wiring, net::open_tap)
    }

    /// The same where `open_tap` gives any non-blocking descriptor that keeps frames apart.
    pub fn with_taps(
        options: &DeviceOptions,
        memory: GuestMemoryMmap,
        wiring: Wiring,
        open_tap: impl Fn(&str) -> Result<File, TapError>,
    ) -> Result<Self, Error> {
        if options.disk.len() + options.net.len() >= VIRTIO_SLOTS as usize {
            return Err(Error::TooMany);
        }
        let plic = wiring
            .plic
            .then(|| Arc::new(Plic::new(wiring.harts, wiring.interrupts.clone())));
        let controller = plic
            .clone()
            .map_or(Controller::Aplic(wiring.interrupts), Controller::Plic);
        let line = |slot| controller.line(virtio_irq(slot));

        let mut virtio: Vec<Arc<Slot>> = Vec::new();
        let (mut disks, mut networks) = (Vec::new(), Vec::new());
        let drain = Arc::<Drain>::default();
        let mut slot = 0;
        for option in &options.disk {
            let block = Block::attach(option, virtio.len(), &memory, line(slot), &drain);
            let device = block.map_err(|source| Error::Disk {
                path: option.path.clone(),
                source,
            })?;
            virtio.push(device.clone());
            let option = option.clone();
            disks.push(DiskHandle { option, device });
            slot += 1;
        }
        for option in &options.net {
            let attach = |tap| Ok(Net::attach(tap, option, &memory, line(slot))?);
            let net = open_tap(&option.tap).and_then(attach);
            let net = net.map_err(|source| Error::Tap {
                name: option.tap.clone(),
                source,
            })?;
            let (doorbell, device) = (net.doorbell(), Arc::new(Slot::new(net)));
            virtio.push(device.clone());
            networks.push(Network {
                slot,
                device,
                doorbell,
            });
            slot += 1;
        }
        virtio.push(Arc::new(Slot::new(Entropy::attach(&memory, line(slot)))));
        let rtc = Rtc::new(controller.line(RTC_IRQ)).map_err(Error::Clock)?;
        let vmgenid = VmGenId::new(controller.line(VMGENID_IRQ)).map_err(Error::GenerationId)?;
        // The console comes last, because it takes over the terminal.
        let (console, input) = console::open(options.serial.as_deref(), wiring.quit)?;
        let uart = Uart::new(console.clone(), input, controller.line(UART_IRQ));
        Ok(Self {
            plic,
            console,
            uart: Arc::new(Mutex::new(uart)),
            rtc: Arc::new(Mutex::new(rtc)),
            vmgenid,
            virtio,
            disks,
            drain,
            networks,
        })
    }
}
