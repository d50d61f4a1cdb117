//! Drives the devices through the bus, as a guest would.

mod block;
mod console;
mod driver;
mod net;
mod plic;
mod transport;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use event_manager::{EventManager, SubscriberOps};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::{Devices, IrqChip, Wiring, halves};
use crate::arch::layout::{RAM_BASE, RTC_BASE, RTC_IRQ};
use crate::config::DeviceConfig;
use crate::sys::sync::lock;

/// The APLIC inputs, and the harts' external interrupts, that are high.
#[derive(Default)]
pub struct Raised {
    lines: Mutex<BTreeSet<u32>>,
    harts: Mutex<BTreeSet<usize>>,
    /// The inputs that have risen.
    edges: Mutex<BTreeSet<u32>>,
    msis: Mutex<Vec<(u64, u32)>>,
    /// Acknowledgements that have bypassed the bus.
    acks: Mutex<u32>,
}

fn mark<T: Ord>(set: &Mutex<BTreeSet<T>>, item: T, level: bool) {
    let changed = if level {
        lock(set).insert(item)
    } else {
        lock(set).remove(&item)
    };
    assert!(changed, "a level that has not changed costs an ioctl");
}

impl IrqChip for Raised {
    fn set_line(&self, irq: u32, level: bool) {
        mark(&self.lines, irq, level);
        lock(&self.edges).extend(level.then_some(irq));
    }

    fn signal_msi(&self, address: u64, data: u32) {
        lock(&self.msis).push((address, data));
    }

    fn take_acks(&self, _: u64) -> u32 {
        std::mem::take(&mut lock(&self.acks))
    }

    fn set_external(&self, hart: usize, level: bool) {
        mark(&self.harts, hart, level);
    }
}

pub struct Board {
    pub devices: Devices,
    pub memory: GuestMemoryMmap,
    raised: Arc<Raised>,
}

impl Board {
    pub fn new(options: DeviceConfig, ram: usize, plic: bool) -> Result<Self, super::Error> {
        Self::with_taps(options, ram, plic, &|_| unreachable!("no test opens a tap"))
    }

    fn with_taps(
        options: DeviceConfig,
        ram: usize,
        plic: bool,
        open_tap: &dyn Fn(&str) -> Result<std::fs::File, super::TapError>,
    ) -> Result<Self, super::Error> {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), ram)]).unwrap();
        let raised = Arc::new(Raised::default());
        let wiring = Wiring {
            harts: 2,
            plic,
            interrupts: raised.clone(),
            quit: Box::new(|| {}),
        };
        let options = DeviceConfig {
            serial: Some("/dev/null".into()),
            ..options
        };
        Ok(Self {
            devices: Devices::with_taps(&options, (&memory).into(), wiring, open_tap)?,
            memory,
            raised,
        })
    }

    pub fn bare(plic: bool) -> Self {
        Self::new(DeviceConfig::default(), 16 << 20, plic).unwrap()
    }

    fn read(&self, address: u64) -> u32 {
        let mut word = [0; 4];
        assert!(self.devices.bus.read(address, &mut word));
        u32::from_le_bytes(word)
    }

    fn write(&self, address: u64, value: u32) {
        assert!(self.devices.bus.write(address, &value.to_le_bytes()));
    }

    fn is_high(&self, irq: u32) -> bool {
        lock(&self.raised.lines).contains(&irq)
    }

    /// Whether an input has risen since the last call.
    fn rose(&self, irq: u32) -> bool {
        lock(&self.raised.edges).remove(&irq)
    }

    fn time(&self) -> u64 {
        u64::from(self.read(RTC_BASE)) | u64::from(self.read(RTC_BASE + 4)) << 32
    }

    /// Writes the clock's time or its alarm.
    fn set_clock(&self, register: u64, time: u64) {
        let [low, high] = halves(time);
        self.write(RTC_BASE + register + 4, high);
        self.write(RTC_BASE + register, low);
    }
}

pub fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_clock_tells_the_date_and_keeps_a_new_one_over_a_reset() {
    let board = Board::bare(false);
    let host = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos();
    let (before, time, after) = (host(), board.time(), host());
    assert!((before..=after).contains(&time.into()));
    board.set_clock(0, 1 << 50);
    board.devices.reset();
    assert_eq!(board.time() >> 40, 1 << 10);
}

#[test]
fn the_alarm_rings_from_the_main_loop() {
    let board = Board::bare(false);
    let mut events = EventManager::new().unwrap();
    board
        .devices
        .subscribers()
        .into_iter()
        .for_each(|each| _ = events.add_subscriber(each));
    board.write(RTC_BASE + 0x10, 1);
    for _ in 0..2 {
        let due = board.time() + 20_000_000;
        board.set_clock(8, due);
        eventually(|| events.run_with_timeout(10).is_ok() && board.is_high(RTC_IRQ));
        assert!(board.time() >= due);
        board.write(RTC_BASE + 0x1c, 1);
        assert!(!board.is_high(RTC_IRQ));
    }
}

#[test]
fn empty_addresses_are_nobodys() {
    let board = Board::bare(false);
    let second_slot = crate::arch::layout::virtio_base(1);
    for address in [
        0,
        crate::arch::layout::MARKER_PAGE,
        crate::arch::layout::PLIC_BASE,
        second_slot,
        u64::MAX,
    ] {
        assert!(
            !board.devices.bus.read(address, &mut [0; 8])
                && !board.devices.bus.write(address, &[0])
        );
    }
}

#[test]
fn an_msi_is_sent_once_for_each_rise_and_each_fresh_cause() {
    use super::interrupt::{Interrupt, Route};
    let raised = Arc::new(Raised::default());
    let mut msi = Interrupt::new(Route::Msi(raised.clone(), 0x2800_1000, 7));
    [true, true, false]
        .into_iter()
        .for_each(|level| msi.set(level));
    msi.follow(1, 1);
    msi.follow(1, 0);
    assert_eq!(*lock(&raised.msis), [(0x2800_1000, 7); 2]);
}
