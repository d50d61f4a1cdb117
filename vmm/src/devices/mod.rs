//! The guest's devices, and the bus that routes its accesses to them.
//!
//! Each device sits behind a lock of its own, which is never held across anything slow. So an
//! access, a pause and a reset all finish promptly, whatever the host's disks are doing.

mod console;
mod irq;
mod log;
mod plic;
mod rtc;
#[cfg(test)]
pub(crate) mod tests;
mod virtio;
mod watch;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use event_manager::MutEventSubscriber;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use self::console::Uart;
pub use self::console::restore_terminal;
use self::irq::Controller;
pub use self::irq::Interrupts;
use self::plic::Plic;
use self::rtc::Rtc;
use self::virtio::Mmio;
use self::virtio::block::Block;
pub use self::virtio::block::{DiskError, DiskHandle, DiskOption, Stamp};
use self::virtio::entropy::Entropy;
use self::virtio::net::{self, Net};
pub use self::virtio::net::{NetOption, TapError};
pub(crate) use self::watch::watch;
use crate::layout::{
    PAGE_SIZE, PLIC_BASE, PLIC_SIZE, RTC_BASE, RTC_IRQ, UART_BASE, UART_IRQ, VIRTIO_BASE,
    VIRTIO_SLOTS, virtio_base, virtio_irq,
};
use crate::output::Output;
use crate::sync::lock;

/// The options of `hartbreak run` that choose devices.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOptions {
    /// Attach a raw image or a block device; repeat for more (vda, vdb, ...)
    #[arg(long, value_name = "FILE[,ro]")]
    pub disk: Vec<DiskOption>,
    /// Attach a network device to an existing tap interface; repeat for more
    #[arg(long, value_name = "tap=NAME[,mac=ADDRESS]")]
    pub net: Vec<NetOption>,
    /// Append the console to this file, and leave the terminal alone
    #[arg(long, value_name = "FILE")]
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
    #[error("cannot open the console log {path:?}: {source}")]
    Serial { path: PathBuf, source: io::Error },
    #[error("cannot set up the console: {0}; --serial FILE logs it instead")]
    Console(io::Error),
    #[error("cannot use the disk {path:?}: {source}")]
    Disk { path: PathBuf, source: DiskError },
    #[error("cannot use the tap {name:?}: {source}")]
    Tap { name: String, source: TapError },
    #[error("a VM takes at most {} disks and network devices together", VIRTIO_SLOTS - 1)]
    TooMany,
    #[error("cannot set up the clock: {0}")]
    Clock(io::Error),
}

/// Saved state does not fit these devices, in the respect named.
#[derive(Debug, thiserror::Error)]
#[error("the saved devices differ from this VM's in {0}")]
pub struct Mismatch(&'static str);

impl Mismatch {
    fn unless(same: bool, what: &'static str) -> Result<(), Self> {
        if same { Ok(()) } else { Err(Self(what)) }
    }
}

/// The state of every device, for a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DevicesState {
    plic: Option<plic::State>,
    uart: console::State,
    rtc: rtc::State,
    virtio: Vec<virtio::State>,
}

/// All of a VM's devices.
pub struct Devices {
    plic: Option<Arc<Plic>>,
    console: Output,
    uart: Arc<Mutex<Uart>>,
    rtc: Arc<Mutex<Rtc>>,
    /// By slot: the disks, the network devices, and entropy.
    virtio: Vec<Arc<Mutex<Mmio>>>,
    disks: Vec<DiskHandle>,
    networks: Vec<Network>,
}

/// The network device in a slot.
struct Network {
    slot: u32,
    device: Arc<Mutex<Mmio<Net>>>,
    doorbell: Arc<EventFd>,
}

/// A device, and an offset in its registers.
enum Target<'a> {
    Virtio(&'a Mutex<Mmio>, u32),
    Uart(u8),
    Plic(&'a Plic, u64),
    Rtc(u64),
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
        open_tap: impl Fn(&str) -> Result<std::fs::File, TapError>,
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

        let mut virtio: Vec<Arc<Mutex<Mmio>>> = Vec::new();
        let (mut disks, mut networks) = (Vec::new(), Vec::new());
        let mut slot = 0;
        for option in &options.disk {
            let block = Block::attach(option, virtio.len(), &memory, line(slot));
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
            let net =
                open_tap(&option.tap).and_then(|tap| Net::attach(tap, option, &memory, line(slot)));
            let net = net.map_err(|source| Error::Tap {
                name: option.tap.clone(),
                source,
            })?;
            let doorbell = lock(&net).doorbell();
            networks.push(Network {
                slot,
                device: net.clone(),
                doorbell,
            });
            virtio.push(net);
            slot += 1;
        }
        virtio.push(Arc::new(Mutex::new(Entropy::attach(&memory, line(slot)))));
        let rtc = Arc::new(Mutex::new(
            Rtc::new(controller.line(RTC_IRQ)).map_err(Error::Clock)?,
        ));
        // The console comes last, because it takes over the terminal.
        let (console, input) = console::open(options.serial.as_deref(), wiring.quit)?;
        let uart = Arc::new(Mutex::new(Uart::new(
            console.clone(),
            input,
            controller.line(UART_IRQ),
        )));
        Ok(Self {
            plic,
            console,
            uart,
            rtc,
            virtio,
            disks,
            networks,
        })
    }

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
        } else {
            within(RTC_BASE, PAGE_SIZE).map(Target::Rtc)
        }
    }

    /// Serves a guest's load. Returns false if nothing is at the address.
    pub fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let value: u64 = match self.decode(address) {
            Some(Target::Virtio(device, offset)) => lock(device).read(offset),
            Some(Target::Uart(offset)) => lock(&self.uart).read(offset).into(),
            Some(Target::Plic(plic, offset)) => plic.read(offset).into(),
            Some(Target::Rtc(offset)) => lock(&self.rtc).read(offset).into(),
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
            Some(Target::Virtio(device, offset)) => lock(device).write(offset, value),
            Some(Target::Uart(offset)) => lock(&self.uart).write(offset, value.to_le_bytes()[0]),
            Some(Target::Plic(plic, offset)) => plic.write(offset, value),
            Some(Target::Rtc(offset)) => lock(&self.rtc).write(offset, value),
            None => return false,
        }
        true
    }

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
        let (stdin, timer) = (lock(&uart).input.descriptor(), lock(&rtc).descriptor());
        let mut subscribers = vec![watch(timer, move || lock(&rtc).update())];
        subscribers.extend(stdin.map(|fd| {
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
    pub fn doorbells(&self) -> Vec<(u64, u32, &EventFd)> {
        let [transmit, _] = halves(net::TRANSMIT as u64);
        let notify = |slot| virtio_base(slot) + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY);
        self.networks
            .iter()
            .map(|network| (notify(network.slot), transmit, &*network.doorbell))
            .collect()
    }

    /// The disks, in slot order.
    pub fn disks(&self) -> &[DiskHandle] {
        &self.disks
    }

    /// The number of virtio-mmio slots in use.
    pub fn virtio_slots(&self) -> u32 {
        self.virtio.len().try_into().unwrap_or(VIRTIO_SLOTS)
    }

    /// Stops the devices at once: until [`Devices::resume`], they touch neither guest memory
    /// nor interrupts. The harts must have stopped. A disk may still finish one system call.
    pub fn pause(&self) {
        self.set_paused(true);
    }

    /// Lets the devices go on.
    pub fn resume(&self) {
        self.set_paused(false);
    }

    fn set_paused(&self, paused: bool) {
        lock(&self.uart).set_paused(paused);
        lock(&self.rtc).set_paused(paused);
        self.virtio
            .iter()
            .for_each(|device| lock(device).set_paused(paused));
    }

    /// Returns every device to its power-on state and lowers its line. Paused devices stay so.
    pub fn reset(&self) {
        lock(&self.uart).reset();
        lock(&self.rtc).reset();
        self.virtio.iter().for_each(|device| lock(device).reset());
        self.plic.iter().for_each(|plic| plic.reset());
    }

    /// The state of paused devices. A disk request in flight is served again after a restore.
    pub fn save(&self) -> DevicesState {
        DevicesState {
            plic: self.plic.as_ref().map(|plic| plic.save()),
            uart: lock(&self.uart).save(),
            rtc: lock(&self.rtc).state.clone(),
            virtio: self
                .virtio
                .iter()
                .map(|device| lock(device).save())
                .collect(),
        }
    }

    /// Gives paused devices a saved state. They raise their lines as they resume.
    pub fn restore(&self, state: &DevicesState) -> Result<(), Mismatch> {
        Mismatch::unless(self.virtio.len() == state.virtio.len(), "their number")?;
        match (&self.plic, &state.plic) {
            (Some(plic), Some(state)) => plic.restore(state)?,
            (None, None) => {}
            _ => return Err(Mismatch("the interrupt controller")),
        }
        lock(&self.uart).restore(&state.uart)?;
        lock(&self.rtc).state = state.rtc.clone();
        self.virtio
            .iter()
            .zip(&state.virtio)
            .try_for_each(|(device, state)| lock(device).restore(state))
    }
}

/// The lower and the upper half of a value.
#[expect(clippy::cast_possible_truncation, reason = "that is the purpose")]
fn halves(value: u64) -> [u32; 2] {
    [value as u32, (value >> 32) as u32]
}

/// Fills as much of `bytes` as the host's generator yields at once, and returns how much.
pub(crate) fn fill_random(bytes: &mut [u8]) -> usize {
    // Not libc's wrapper: std declares that weak, and a static link with LTO may leave it null.
    // SAFETY: the pointer and the length are those of a live slice.
    let count = unsafe {
        libc::syscall(
            libc::SYS_getrandom,
            bytes.as_mut_ptr(),
            bytes.len(),
            libc::GRND_NONBLOCK,
        )
    };
    count.try_into().unwrap_or(0)
}
