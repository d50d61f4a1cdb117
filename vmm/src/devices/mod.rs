//! The guest's devices, and the bus that routes its accesses to them.
//!
//! Each device sits behind a lock of its own, which is never held across anything slow. So an
//! access, a pause and a reset all finish promptly, whatever the host's disks are doing.

mod console;
mod irq;
mod plic;
mod watch;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use event_manager::MutEventSubscriber;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use self::console::Uart;
use self::irq::Controller;
pub use self::irq::Interrupts;
use self::plic::Plic;
pub(crate) use self::watch::watch;
use crate::layout::{PLIC_BASE, PLIC_SIZE, UART_BASE, UART_IRQ};
use crate::output::Output;
use crate::sync::lock;

/// The options of `hartbreak run` that choose devices.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct DeviceOptions {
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
}

/// All of a VM's devices.
pub struct Devices {
    plic: Option<Arc<Plic>>,
    console: Output,
    uart: Arc<Mutex<Uart>>,
}

impl Devices {
    /// Opens the host's end of each device.
    pub fn new(
        options: &DeviceOptions,
        _memory: GuestMemoryMmap,
        wiring: Wiring,
    ) -> Result<Self, Error> {
        let plic = wiring
            .plic
            .then(|| Arc::new(Plic::new(wiring.harts, wiring.interrupts.clone())));
        let controller = plic
            .clone()
            .map_or(Controller::Aplic(wiring.interrupts), Controller::Plic);
        let (console, input) = console::open(options.serial.as_deref(), wiring.quit)?;
        let uart = Uart::new(console.clone(), input, controller.line(UART_IRQ));
        Ok(Self {
            plic,
            console,
            uart: Arc::new(Mutex::new(uart)),
        })
    }

    /// Serves a guest's load. Returns false if nothing is at the address.
    pub fn read(&self, address: u64, data: &mut [u8]) -> bool {
        let value = match (address, &self.plic) {
            (UART_BASE..0x1000_0100, _) => lock(&self.uart).read(address.to_le_bytes()[0]).into(),
            (PLIC_BASE.., Some(plic)) if address < PLIC_BASE + PLIC_SIZE => {
                plic.read(address - PLIC_BASE)
            }
            _ => return false,
        };
        data.iter_mut()
            .zip(u64::from(value).to_le_bytes())
            .for_each(|(to, from)| *to = from);
        true
    }

    /// Serves a guest's store. Returns false if nothing is at the address.
    pub fn write(&self, address: u64, data: &[u8]) -> bool {
        let mut word = [0; 4];
        word.iter_mut().zip(data).for_each(|(to, from)| *to = *from);
        match (address, &self.plic) {
            (UART_BASE..0x1000_0100, _) => {
                lock(&self.uart).write(address.to_le_bytes()[0], word[0])
            }
            (PLIC_BASE.., Some(plic)) if address < PLIC_BASE + PLIC_SIZE => {
                plic.write(address - PLIC_BASE, u32::from_le_bytes(word))
            }
            _ => return false,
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
        let uart = Arc::clone(&self.uart);
        let stdin = lock(&uart).input.descriptor();
        Vec::from_iter(stdin.map(|fd| {
            watch(fd, move || {
                let mut uart = lock(&uart);
                uart.input.fill();
                uart.update();
            })
        }))
    }

    /// Four-byte stores that KVM may turn into an event instead of an exit: address and value.
    pub fn doorbells(&self) -> Vec<(u64, u32, &EventFd)> {
        Vec::new()
    }

    /// The number of virtio-mmio slots in use.
    pub fn virtio_slots(&self) -> u32 {
        0
    }

    /// Stops the devices at once: until [`Devices::resume`], they touch neither guest memory
    /// nor interrupts. The harts must have stopped.
    pub fn pause(&self) {
        lock(&self.uart).set_paused(true);
    }

    /// Lets the devices go on.
    pub fn resume(&self) {
        lock(&self.uart).set_paused(false);
    }

    /// Returns every device to its power-on state and lowers its line. Paused devices stay so.
    pub fn reset(&self) {
        lock(&self.uart).reset();
        self.plic.iter().for_each(|plic| plic.reset());
    }

    /// The state of paused devices.
    pub fn save(&self) -> DevicesState {
        DevicesState {
            plic: self.plic.as_ref().map(|plic| plic.save()),
            uart: lock(&self.uart).save(),
        }
    }

    /// Gives paused devices a saved state. They raise their lines as they resume.
    pub fn restore(&self, state: &DevicesState) -> Result<(), Mismatch> {
        match (&self.plic, &state.plic) {
            (Some(plic), Some(state)) => plic.restore(state)?,
            (None, None) => {}
            _ => return Err(Mismatch("the interrupt controller")),
        }
        lock(&self.uart).restore(&state.uart)
    }
}

/// Fills as much of `bytes` as the host's generator yields at once, and returns how much.
pub(crate) fn fill_random(bytes: &mut [u8]) -> usize {
    // SAFETY: the pointer and the length are those of a live slice.
    let count =
        unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), libc::GRND_NONBLOCK) };
    count.try_into().unwrap_or(0)
}
