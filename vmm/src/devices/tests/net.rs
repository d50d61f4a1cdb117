use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use super::Board;
use super::driver::*;
use crate::config::{DeviceConfig, NetConfig};

const CHECKSUMS: u64 = 1 << 1;
const SEGMENTS_V4: u64 = 1 << 7;
const MERGES: u64 = 1 << 15;

/// A board whose first slot is a network device, and the far end of its cable.
fn connect(features: u64) -> (Board, UnixDatagram) {
    let (near, far) = UnixDatagram::pair().unwrap();
    near.set_nonblocking(true).unwrap();
    let options = DeviceConfig {
        net: vec!["tap=t".parse().unwrap()],
        ..Default::default()
    };
    let board = Board::with_taps(options, 16 << 20, false, &|_| {
        Ok(OwnedFd::from(near.try_clone()?).into())
    })
    .unwrap();
    board.start(features, 2);
    (board, far)
}

fn offer_room(board: &Board, head: u16) {
    board.offer(0, head, &[(DATA + 1000 * u64::from(head), 1000, WRITE, 0)]);
    board.notify(0);
}

#[test]
fn a_scattered_frame_is_sent_whole() {
    let (board, far) = connect(0);
    board.put(DATA, b"header......payload");
    board.describe(DATA + 0x100, &[(DATA, 12, NEXT, 1), (DATA + 12, 7, 0, 0)]);
    board.offer(1, 0, &[(DATA + 0x100, 32, INDIRECT, 0)]);
    board.notify(1);
    let mut frame = [0; 64];
    let len = far.recv(&mut frame).unwrap();
    assert_eq!(
        (&frame[..len], board.used_count(1)),
        (&b"header......payload"[..], 1)
    );
}

#[test]
fn a_merged_frame_waits_for_enough_buffers_and_appears_at_once() {
    let (board, far) = connect(MERGES);
    let mut frame: Vec<u8> = (0..=250).cycle().take(2500).collect();
    frame[1] = 0;
    far.send(&frame).unwrap();
    for head in 0..3 {
        assert_eq!(board.used_count(0), 0);
        offer_room(&board, head);
    }
    assert_eq!(
        [0, 1, 2].map(|index| board.used_element(0, index)),
        [[0, 1000], [1, 1000], [2, 500]]
    );
    frame[10..12].copy_from_slice(&[3, 0]);
    assert_eq!((board.used_count(0), board.get(DATA, 2500)), (3, frame));
}

#[test]
fn a_frame_that_cannot_fit_is_dropped_and_the_next_arrives() {
    let (board, far) = connect(0);
    far.send(&[0; 1001]).unwrap();
    far.send(&[&[0, 0][..], &[2; 58]].concat()).unwrap();
    offer_room(&board, 0);
    assert_eq!(
        (board.drain(0), board.get(DATA + 9, 4)),
        (60, vec![2, 1, 0, 2])
    );
}

#[test]
fn a_driver_sees_no_offload_that_it_did_not_ask_for() {
    // A header's flags and kind of segments.
    let (valid, unsummed, v4, v6, congested) = ([2, 0], [1, 0], [1, 1], [1, 4], [1, 0x81]);
    for (features, expected) in [
        (0, &[[0, 0]][..]),
        (CHECKSUMS, &[valid, unsummed]),
        (CHECKSUMS | SEGMENTS_V4, &[valid, unsummed, v4]),
    ] {
        let (board, far) = connect(features);
        for (head, header) in (0..).zip([valid, unsummed, v4, v6, congested]) {
            far.send(&[&header[..], &[0; 58]].concat()).unwrap();
            offer_room(&board, head);
        }
        let seen = (0..board.used_count(0)).map(|at| board.get(DATA + 1000 * u64::from(at), 2));
        assert_eq!(Vec::from_iter(seen), expected);
    }
}

#[test]
fn the_option_is_read_as_people_type_it() {
    let parse = str::parse::<NetConfig>;
    let expected = NetConfig {
        tap: "Tap0".into(),
        mac: Some([0x52, 0x54, 0, 0xab, 0xcd, 0xef]),
    };
    assert_eq!(
        parse("tap=Tap0,mac=52:54:00:ab:cd:ef"),
        Ok(expected.clone())
    );
    assert_eq!(parse("MAC=52-54-00-AB-CD-EF, TAP=Tap0"), Ok(expected));
    for (text, cause) in [
        ("tap0", "tap=NAME"),
        ("tap=a,tap=b", "tap=NAME"),
        ("tap=", "1 to 15"),
        ("tap=a,mac=52:54", "six"),
        ("tap=a,mac=01:00:00:00:00:01", "multicast"),
    ] {
        assert!(parse(text).unwrap_err().contains(cause), "{text}");
    }
}
