//! A little RAM and one of each device.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;
use std::sync::Arc;
use std::{fs, iter};

use tempfile::NamedTempFile;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vmm::arch::Platform;
use vmm::arch::layout::{IRQ_SOURCES, RAM_BASE};
use vmm::config::{DeviceConfig, DiskConfig};
use vmm::devices::{Devices, IrqChip, Wiring};

pub const HARTS: usize = 3;
pub const RAM: usize = 64 << 10;
const DISK: [u8; 5000] = [0xd1; 5000];

/// Its virtio slots hold a disk, a read-only disk, a network device and entropy.
pub struct Board {
    pub devices: Devices,
    pub memory: GuestMemoryMmap,
    /// The far end of the network.
    pub cable: UnixDatagram,
    disks: [NamedTempFile; 2],
}

struct Lines;

impl IrqChip for Lines {
    fn set_line(&self, irq: u32, _: bool) {
        assert!((1..=IRQ_SOURCES).contains(&irq));
    }

    fn set_external(&self, hart: usize, _: bool) {
        assert!(hart < HARTS);
    }

    fn signal_msi(&self, _: u64, _: u32) {}

    fn take_acks(&self, _: u64) -> u32 {
        0
    }
}

thread_local! {
    /// One serves every input, since its threads last as long as the process.
    static BOARD: Board = Board::new();
}

impl Board {
    fn new() -> Self {
        let disks = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let option = |(disk, read_only): (&NamedTempFile, bool)| {
            fs::write(disk, DISK).unwrap();
            let path = disk.path().into();
            DiskConfig {
                path,
                read_only,
                unchanged: false,
            }
        };
        let options = DeviceConfig {
            disk: disks.iter().zip([false, true]).map(option).collect(),
            net: vec!["tap=none,mac=02:00:00:00:00:01".parse().unwrap()],
            serial: Some("/dev/null".into()),
        };
        let wiring = Wiring {
            harts: HARTS,
            plic: true,
            interrupts: Arc::new(Lines),
            quit: Box::new(|| {}),
        };
        let (near, cable) = UnixDatagram::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        cable.set_nonblocking(true).unwrap();
        let tap = |_: &str| Ok(OwnedFd::from(near.try_clone()?).into());
        let memory = ram(RAM);
        Self {
            devices: Devices::with_taps(&options, (&memory).into(), wiring, tap).unwrap(),
            memory,
            cable,
            disks,
        }
    }

    /// Lends `work` the board as at power-on, and checks that no disk comes to harm.
    pub fn with<T>(work: impl FnOnce(&Self) -> T) -> T {
        BOARD.with(|board| {
            board.devices.reset();
            board.devices.resume();
            board.put(0, &[0; RAM]);
            let result = work(board);
            board.devices.pause();
            iter::from_fn(|| board.cable.recv(&mut []).ok()).for_each(drop);
            let [writable, read_only] = &board.disks;
            let length = writable.as_file().metadata().unwrap().len();
            assert!(length <= DISK.len().next_multiple_of(512) as u64);
            assert!(fs::read(read_only).unwrap() == DISK);
            result
        })
    }

    /// Stores as much of `bytes` as there is room for.
    pub fn put(&self, offset: u64, bytes: &[u8]) {
        let _ = self.memory.write(bytes, GuestAddress(RAM_BASE + offset));
    }
}

pub fn ram(bytes: usize) -> GuestMemoryMmap {
    GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), bytes)]).unwrap()
}

pub fn platform() -> Platform {
    Platform {
        harts: HARTS,
        isa: vec!["i", "m", "a", "sstc"],
        mmu_type: "riscv,sv39",
        timebase: 10_000_000,
        cbom_block: Some(64),
        cboz_block: None,
        cbop_block: None,
        imsic_ids: None,
    }
}
