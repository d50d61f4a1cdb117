//! From the user's options to a set of devices.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::bus::MmioBus;
use super::console::{self, Uart};
use super::finisher::Finisher;
use super::interrupt::{Interrupt, IrqChip, Route};
use super::plic::Plic;
use super::rtc::Rtc;
use super::virtio::Slot;
use super::virtio::block::{Block, DiskError, DiskHandle};
use super::virtio::entropy::Entropy;
use super::virtio::mmio::{MmioInterrupt, MmioTransport};
use super::virtio::net::{self, Net, TapError};
use super::{Devices, Drain, Network, VmGenId};
use crate::arch::layout::{
    FINISHER_BASE, PAGE_SIZE, PLIC_BASE, PLIC_SIZE, RTC_BASE, RTC_IRQ, UART_BASE, UART_IRQ,
    VIRTIO_SLOTS, VMGENID_BASE, VMGENID_IRQ, VMGENID_SIZE, virtio_base, virtio_irq,
};
use crate::config::DeviceConfig;
use crate::memory::GuestRam;
use crate::sys::output_file;

/// How devices reach the rest of the VM.
pub struct Wiring {
    pub harts: usize,
    /// Whether the VM uses our PLIC, and not KVM's AIA.
    pub plic: bool,
    pub interrupts: Arc<dyn IrqChip>,
    /// Called when the user types the escape sequence. It must not call back into the devices.
    pub quit: Box<dyn Fn() + Send + Sync>,
}

#[derive(Debug, thiserror::Error)]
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
    pub fn new(options: &DeviceConfig, memory: GuestRam, wiring: Wiring) -> Result<Self, Error> {
        Self::with_taps(options, memory, wiring, net::open_tap)
    }

    /// The same where `open_tap` gives any non-blocking descriptor that keeps frames apart.
    pub fn with_taps(
        options: &DeviceConfig,
        memory: GuestRam,
        wiring: Wiring,
        open_tap: impl Fn(&str) -> Result<File, TapError>,
    ) -> Result<Self, Error> {
        if options.disk.len() + options.net.len() >= VIRTIO_SLOTS as usize {
            return Err(Error::TooMany);
        }
        let plic = wiring
            .plic
            .then(|| Arc::new(Plic::new(wiring.harts, wiring.interrupts.clone())));
        let wire = |irq| match &plic {
            Some(plic) => Interrupt::new(Route::Plic(plic.clone(), irq)),
            None => Interrupt::new(Route::Aplic(wiring.interrupts.clone(), irq)),
        };
        let interrupts =
            (0..).map(|slot| Arc::new(MmioInterrupt::new(slot, wire(virtio_irq(slot)))));
        let interrupts =
            Vec::from_iter(interrupts.take(options.disk.len() + options.net.len() + 1));
        let line = |slot: u32| interrupts[slot as usize].clone();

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
            let (ioeventfd, device) = (net.ioeventfd(), Arc::new(Slot::new(net)));
            virtio.push(device.clone());
            networks.push(Network {
                slot,
                device,
                ioeventfd,
            });
            slot += 1;
        }
        virtio.push(Arc::new(Slot::new(Entropy::attach(&memory, line(slot)))));
        let rtc = Arc::new(Mutex::new(Rtc::new(wire(RTC_IRQ)).map_err(Error::Clock)?));
        let vmgenid = Arc::new(VmGenId::new(wire(VMGENID_IRQ)).map_err(Error::GenerationId)?);
        // The console comes last, because it takes over the terminal.
        let (console, input) = console::open(options.serial.as_deref(), wiring.quit)?;
        let uart = Uart::new(console.clone(), input, wire(UART_IRQ));
        let uart = Arc::new(Mutex::new(uart));

        let mut bus = MmioBus::default();
        bus.insert(FINISHER_BASE, PAGE_SIZE, Arc::new(Finisher));
        bus.insert(RTC_BASE, PAGE_SIZE, rtc.clone());
        bus.insert(VMGENID_BASE, VMGENID_SIZE, vmgenid.clone());
        bus.insert(UART_BASE, 0x100, uart.clone());
        if let Some(plic) = &plic {
            bus.insert(PLIC_BASE, PLIC_SIZE, plic.clone());
        }
        let mount = |(slot, (device, interrupt))| {
            let transport = Arc::new(MmioTransport::new(device, interrupt));
            bus.insert(virtio_base(slot), PAGE_SIZE, transport.clone());
            transport
        };
        let virtio = (0..)
            .zip(virtio.into_iter().zip(interrupts))
            .map(mount)
            .collect();
        Ok(Self {
            bus,
            plic,
            console,
            uart,
            rtc,
            vmgenid,
            virtio,
            disks,
            drain,
            networks,
        })
    }
}
