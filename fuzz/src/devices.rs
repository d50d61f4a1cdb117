//! MMIO and virtqueues: a guest's loads, stores and writes to RAM, with frames from the network,
//! resets and snapshots in between.

use vm_memory::{Bytes, GuestAddress};
use vmm::arch::layout::{PLIC_BASE, RAM_BASE, RTC_BASE, UART_BASE, VMGENID_BASE, virtio_base};

use crate::board::Board;
use crate::{Input, words};

/// An access names one of these, and an offset in it. The virtio slots come first.
const WINDOWS: [u64; 11] = [
    virtio_base(0),
    virtio_base(1),
    virtio_base(2),
    virtio_base(3),
    virtio_base(4),
    UART_BASE,
    RTC_BASE,
    PLIC_BASE,
    PLIC_BASE + 0x2000,
    PLIC_BASE + 0x20_0000,
    VMGENID_BASE,
];
const WIDTHS: [usize; 4] = [4, 1, 2, 8];

const STORE: u8 = 0;
const PUT: u8 = 1;
const LOAD: u8 = 2;
const FRAME: u8 = 3;
const SNAPSHOT: u8 = 4;
const RESET: u8 = 5;

/// Where the seeds keep things in RAM.
const AVAILABLE: u16 = 0x400;
const USED: u16 = 0x800;
const DATA: u16 = 0x1000;

pub fn run(input: &[u8]) -> bool {
    Board::with(|board| {
        drive(board, input);
        let index = GuestAddress(RAM_BASE + u64::from(USED) + 2);
        board.memory.read_obj::<u16>(index).unwrap() > 0
    })
}

pub(crate) fn drive(board: &Board, input: &[u8]) {
    let (devices, mut input) = (&board.devices, Input(input));
    while !input.0.is_empty() {
        match input.pick(&[STORE, PUT, LOAD, FRAME, SNAPSHOT, RESET]) {
            access @ (STORE | LOAD) => {
                let (address, width) =
                    (input.pick(&WINDOWS) + input.number(2), input.pick(&WIDTHS));
                match access {
                    STORE => devices
                        .bus
                        .write(address, &input.number(width).to_le_bytes()[..width]),
                    _ => devices.bus.read(address, &mut [0; 8][..width]),
                };
            }
            PUT => {
                let (offset, length) = (input.number(2), input.byte());
                board.put(offset, input.bytes(length.into()));
            }
            // A full cable drops it, as a tap would.
            FRAME => {
                let (length, fill) = (8 * usize::from(input.byte()), input.byte());
                drop(board.cable.send(&vec![fill; length]));
            }
            SNAPSHOT => {
                devices.pause();
                let saved = devices.save();
                devices.restore(&saved).expect("what is saved restores");
                assert_eq!(devices.save(), saved);
                devices.resume();
            }
            _ => devices.reset(),
        }
    }
}

struct Script {
    bytes: Vec<u8>,
    window: u8,
}

impl Script {
    fn store(&mut self, offset: u16, value: u32) {
        let [low, high] = offset.to_le_bytes();
        self.bytes.extend([STORE, self.window, low, high, 0]);
        self.bytes.extend(value.to_le_bytes());
    }

    fn put(&mut self, offset: u16, bytes: &[u8]) {
        let [low, high] = offset.to_le_bytes();
        self.bytes
            .extend([PUT, low, high, bytes.len().try_into().unwrap()]);
        self.bytes.extend(bytes);
    }
}

/// Starts the device in `slot`, and offers it `chain` twice: lengths, and whether it may write.
fn request(slot: u8, queue: u32, features: u32, header: &[u64], chain: &[(u64, bool)]) -> Vec<u8> {
    let mut script = Script {
        bytes: vec![FRAME, 20, 0],
        window: slot,
    };
    let address = |offset: u16| u32::try_from(RAM_BASE).unwrap() + u32::from(offset);
    let negotiate = [(0x20, features), (0x24, 1), (0x20, 1), (0x70, 11)];
    let place = [
        (0x80, address(0)),
        (0x90, address(AVAILABLE)),
        (0xa0, address(USED)),
    ];
    let (select, start) = ([(0x30, queue), (0x38, 8)], [(0x44, 1), (0x70, 15)]);
    for (register, value) in [&negotiate[..], &select, &place, &start].concat() {
        script.store(register, value);
    }
    let describe = |(index, &(length, writable)): (u64, &(u64, bool))| {
        let flags = u64::from(index + 1 < chain.len() as u64) | u64::from(writable) << 1;
        let buffer = u64::from(address(DATA)) + 0x400 * index;
        [buffer, length | flags << 32 | (index + 1) << 48]
    };
    script.put(
        0,
        &words(&Vec::from_iter((0..).zip(chain).flat_map(describe))),
    );
    script.put(DATA, &words(header));
    script.put(AVAILABLE, &[0, 0, 2, 0, 0, 0, 0, 0]);
    script.store(0x50, queue);
    script.store(0x64, 1);
    script.bytes.push(SNAPSHOT);
    script.bytes
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (event_index, merged_buffers) = (1 << 29, 1 << 15);
    let (read, write, identify) = (0, 1, 8);
    let block = |slot, kind, writable| {
        let chain = [(16, false), (512, writable), (1, true)];
        request(slot, 0, event_index, &[kind, 1], &chain)
    };
    // None of these waits for the disk's thread.
    vec![
        block(0, identify, true),
        block(1, write, false),
        request(0, 0, 0, &[read, 0], &[(16, false), (1, true)]),
        request(2, 0, merged_buffers, &[], &[(100, true)]),
        request(2, 1, 0, &[], &[(12, false), (60, false)]),
        request(3, 0, event_index, &[], &[(64, true)]),
        [request(3, 0, 0, &[], &[(1, true)]), block(0, write, false)].concat(),
        [request(3, 0, 0, &[], &[(1, true)]), block(1, read, true)].concat(),
    ]
}
