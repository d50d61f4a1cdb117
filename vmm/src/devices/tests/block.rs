use std::fs;
use std::path::Path;

use tempfile::NamedTempFile;

use super::Board;
use super::driver::*;
use crate::arch::layout::{RAM_BASE, VIRTIO_BASE};
use crate::config::{DeviceConfig, DiskConfig};
use crate::devices::{DevicesState, Error};

const READ: u32 = 0;
const OUT: u32 = 1;
const FLUSH: u32 = 4;
const CAN_FLUSH: u64 = 1 << 9;
const HEADER: u64 = DATA - 0x100;
const RESULT: u64 = DATA - 1;

fn image(folder: impl AsRef<Path>, bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new_in(folder).unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn zeros(len: usize) -> NamedTempFile {
    image(std::env::temp_dir(), &vec![0; len])
}

fn attach(path: impl AsRef<Path>, suffix: &str) -> Result<Board, Error> {
    let disk = format!("{}{suffix}", path.as_ref().display())
        .parse()
        .unwrap();
    let board = Board::new(
        DeviceConfig {
            disk: vec![disk],
            ..Default::default()
        },
        16 << 20,
        false,
    )?;
    board.start(CAN_FLUSH, 1);
    Ok(board)
}

fn refusal(path: impl AsRef<Path>, suffix: &str) -> String {
    attach(path, suffix)
        .err()
        .expect("it was accepted")
        .to_string()
}

/// Offers a request whose data, at `DATA`, is split unevenly.
fn offer(board: &Board, kind: u32, sector: u64, len: u32) {
    board.put(
        HEADER,
        &[u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat(),
    );
    board.put(RESULT, &[0xff]);
    let flags = NEXT | if kind == OUT { 0 } else { WRITE };
    let (first, second) = (len / 3, len - len / 3);
    let data = [
        (DATA, first, flags, 2),
        (DATA + u64::from(first), second, flags, 3),
    ];
    board.offer(
        0,
        0,
        &[
            (HEADER, 16, NEXT, 1),
            data[0],
            data[1],
            (RESULT, 1, WRITE, 0),
        ],
    );
}

fn request(board: &Board, kind: u32, sector: u64, len: u32) -> u8 {
    offer(board, kind, sector, len);
    board.notify(0);
    board.drain(0);
    board.get(RESULT, 1)[0]
}

#[test]
fn data_makes_the_round_trip_on_a_disk_and_in_memory() {
    let data: Vec<u8> = (0..3 << 17u32).flat_map(u32::to_le_bytes).collect();
    for folder in [std::env::temp_dir(), "/dev/shm".into()] {
        let file = image(folder, &vec![0; 2 << 20]);
        let board = attach(&file, "").unwrap();
        board.put(DATA, &data);
        assert_eq!(
            (
                request(&board, OUT, 3, 3 << 19),
                request(&board, FLUSH, 0, 0)
            ),
            (0, 0)
        );
        assert!(fs::read(&file).unwrap()[3 * 512..][..data.len()] == data);
        board.put(DATA, &vec![0; data.len()]);
        assert_eq!(request(&board, READ, 3, 3 << 19), 0);
        assert!(board.get(DATA, data.len()) == data);
    }
}

#[test]
fn bad_requests_fail_and_leave_the_image_alone() {
    let file = zeros(4096);
    let board = attach(&file, "").unwrap();
    board.put(DATA, &[7; 1024]);
    for (sector, len) in [
        (7, 1024),
        (8, 512),
        (u64::MAX, 512),
        (1 << 55, 512),
        (0, 100),
    ] {
        assert_eq!(
            request(&board, OUT, sector, len),
            1,
            "{len} bytes at sector {sector}"
        );
    }
    assert_eq!(request(&board, 99, 0, 0), 2);
    for (sector, status, written) in [(0, 0, 513), (8, 1, 0)] {
        assert_eq!(request(&board, READ, sector, 512), status);
        assert_eq!(board.drain(0), written);
    }
    assert_eq!(fs::read(&file).unwrap(), [0; 4096]);
    // Another file, since the first one's thread may keep its lock a moment after the board is gone.
    let file = zeros(4096);
    let board = attach(&file, ",RO").unwrap();
    assert_ne!(board.read(VIRTIO_BASE + 0x10) & 1 << 5, 0);
    board.put(DATA, &[7; 512]);
    assert_eq!(request(&board, OUT, 0, 512), 1);
    assert_eq!(fs::read(&file).unwrap(), [0; 4096]);
    board.offer(0, 0, &[(HEADER, 16, 0, 0)]);
    board.notify(0);
    assert!(board.needs_reset());
}

#[test]
fn a_partial_sector_is_padded_and_a_shrunken_image_is_an_error() {
    let file = image(std::env::temp_dir(), &[5; 700]);
    let board = attach(&file, "").unwrap();
    assert_eq!(board.read(VIRTIO_BASE + 0x100), 2);
    board.put(DATA, &[9; 1024]);
    assert_eq!(request(&board, READ, 0, 1024), 0);
    assert_eq!(board.get(DATA, 1024), [&[5; 700][..], &[0; 324]].concat());
    file.as_file().set_len(100).unwrap();
    assert_eq!(request(&board, READ, 0, 512), 1);
}

#[test]
fn one_writer_or_many_readers() {
    let file = zeros(512);
    let writer = attach(&file, "").unwrap();
    assert!(refusal(&file, "").contains("in use") && refusal(&file, ",ro").contains("in use"));
    drop(writer);
    let _readers = [attach(&file, ",ro").unwrap(), attach(&file, ",ro").unwrap()];
    assert!(refusal(&file, "").contains("in use"));
}

#[test]
fn unfit_disks_are_refused_by_name() {
    let qcow2 = image(std::env::temp_dir(), b"QFI\xfb\0\0\0\x03");
    let command = format!(
        "qemu-img convert -f qcow2 -O raw '{}'",
        qcow2.path().display()
    );
    assert!(refusal(&qcow2, "").contains(&command));
    assert!(refusal(zeros(0), "").contains("empty"));
    assert!(refusal(zeros(512), ",cache=none").contains("FILE,ro"));
    assert!(refusal("/dev/null", "").contains("neither a file"));
    assert_eq!(
        "a,b,ro".parse(),
        Ok(DiskConfig {
            path: "a,b".into(),
            read_only: true,
            unchanged: false,
        })
    );
    for text in ["a,b,ro,unchanged", "a,b,unchanged=on, RO"] {
        let option: DiskConfig = text.parse().unwrap();
        assert!(option.path.ends_with("a,b") && option.read_only && option.unchanged);
    }
}

#[test]
fn a_request_in_flight_waits_out_a_pause_and_survives_a_snapshot() {
    let file = zeros(8 << 20);
    let board = attach(&file, "").unwrap();
    board.put(DATA, &vec![3; 8 << 20]);
    offer(&board, OUT, 0, 8 << 20);
    board.notify(0);
    board.devices.pause();
    let ram = board.get(RAM_BASE, 16 << 20);
    let saved = serde_json::to_string(&board.devices.save()).unwrap();
    let state: DevicesState = serde_json::from_str(&saved).unwrap();

    let copy = image(std::env::temp_dir(), &fs::read(&file).unwrap());
    let restored = attach(&copy, "").unwrap();
    restored.devices.pause();
    restored.put(RAM_BASE, &ram);
    restored.devices.restore(&state).unwrap();
    assert!(
        board.get(RAM_BASE, 16 << 20) == ram,
        "a paused device wrote to the guest"
    );
    for (board, file) in [(restored, copy), (board, file)] {
        board.devices.resume();
        board.drain(0);
        assert_eq!((board.get(RESULT, 1)[0], board.read(INTERRUPT)), (0, 1));
        assert!(fs::read(file).unwrap() == vec![3; 8 << 20]);
    }
    let file = zeros(512);
    let smaller = attach(&file, "").unwrap();
    let mismatch = smaller.devices.restore(&state).unwrap_err().to_string();
    for words in [
        file.path().to_str().unwrap(),
        "size",
        "16384 sectors",
        "1 sectors",
    ] {
        assert!(mismatch.contains(words), "{mismatch}");
    }
}

#[test]
fn after_a_reset_no_reused_memory_reaches_the_disk() {
    let file = zeros(8 << 20);
    let board = attach(&file, "").unwrap();
    offer(&board, OUT, 0, 8 << 20);
    board.notify(0);
    board.start(CAN_FLUSH, 1);
    // As every hart does.
    super::eventually(|| !board.devices.drain().is_pending());
    board.put(DATA, &vec![0xee; 8 << 20]);
    assert_eq!(request(&board, FLUSH, 0, 0), 0);
    assert!(!fs::read(&file).unwrap().contains(&0xee));
}
