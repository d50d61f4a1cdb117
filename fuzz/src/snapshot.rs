//! Snapshot files, as far as a restore goes without KVM, and then a guest that carries on.
//!
//! An input that starts with `{` is the state's JSON, and gets the rest of a file around it, since
//! no mutation would get past the checksum. Any other is a whole file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use twox_hash::XxHash64;
use vmm::arch::layout::PAGE_SIZE;
use vmm::memory::pages::Pages;
use vmm::snapshot::{self, HartState, Processor, RAM_OFFSET, SavedConfig, Snapshot, State};

use crate::board::{Board, HARTS, RAM, platform};
use crate::sbi::Machine;
use crate::{devices, sbi, words};

const STATE_OFFSET: u64 = RAM_OFFSET + RAM as u64;

fn file_of(input: &[u8]) -> File {
    let file = tempfile::tempfile().unwrap();
    if input.starts_with(b"{") {
        let fields = [
            1,
            RAM as u64,
            input.len() as u64,
            XxHash64::oneshot(0, input),
        ];
        let header = [&b"HARTBREAKSNAP\r\n\0"[..], &words(&fields)].concat();
        file.write_all_at(&header, 0).unwrap();
        file.write_all_at(input, STATE_OFFSET).unwrap();
    } else {
        file.write_all_at(input, 0).unwrap();
    }
    file
}

pub fn run(input: &[u8]) -> bool {
    let Ok(snapshot) = Snapshot::read(file_of(input)) else {
        return false;
    };
    // The restore maps these without looking again.
    let memory = snapshot.state.config.memory;
    for extent in &snapshot.extents {
        assert!(extent.start < extent.end && extent.end <= memory);
        assert!((extent.start | extent.end).is_multiple_of(PAGE_SIZE));
    }
    let _ = snapshot.verify(&mut |_, _| Ok(()));
    let state = snapshot.state;
    let fits = state.processor.check_fit(&Processor::of(&platform()));

    let mut machine = Machine::new();
    let mut whole = fits.is_ok() & machine.sse.restore(&state.sse).is_ok();
    for (hart, saved) in machine.harts.iter_mut().zip(&state.harts) {
        let restored = hart
            .pmu
            .restore(&saved.pmu, &mut hart.counters, &machine.ram);
        whole &= restored.is_ok();
        hart.pmu.resume(&mut hart.counters).unwrap();
    }
    machine.drive(&sbi::seeds()[0]);

    Board::with(|board| {
        board.devices.pause();
        if board.devices.restore(&state.devices).is_err() {
            return false;
        }
        board.devices.resume();
        devices::drive(board, &devices::seeds()[0]);
        whole
    })
}

/// The JSON of a VM that is in a handler, with a counter running and a device at work.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut machine = Machine::new();
    machine.drive(&sbi::seeds()[1]);
    let harts = machine.harts.each_mut().map(|hart| {
        hart.pmu.pause(&mut hart.counters);
        HartState {
            registers: [(1, vec![2])].into(),
            pmu: hart.pmu.save(),
            ..HartState::default()
        }
    });
    let config = SavedConfig {
        cpus: HARTS.try_into().unwrap(),
        memory: RAM as u64,
        hidden: vec!["aia".into()],
        sse_events: vec![1],
        nmi_event: 0,
        built_in: Some("idle".into()),
        disks: Vec::new(),
        nets: Vec::new(),
    };
    let file = tempfile::tempfile().unwrap();
    Board::with(|board| {
        devices::drive(board, &devices::seeds()[0]);
        board.devices.pause();
        let state = State {
            config,
            processor: Processor::of(&platform()),
            time: 0,
            harts: harts.into(),
            aia: None,
            devices: board.devices.save(),
            sse: machine.sse.save(),
        };
        let ram = Pages {
            memory: board.memory.clone(),
            backing: None,
        };
        snapshot::write(&file, state, &ram, &mut |_, _| Ok(())).unwrap();
    });
    let length = file.metadata().unwrap().len() - STATE_OFFSET;
    let mut json = vec![0; length.try_into().unwrap()];
    file.read_exact_at(&mut json, STATE_OFFSET).unwrap();
    vec![json]
}
