//! The transport and the rings, through the entropy device.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::Board;
use super::driver::*;
use crate::arch::layout::{RAM_BASE, VIRTIO_BASE};

fn draw(board: &Board) -> Vec<u8> {
    board.offer(0, 0, &[(DATA, 64, WRITE, 0)]);
    board.notify(0);
    board.get(DATA, board.drain(0) as usize)
}

#[test]
fn entropy_arrives_with_an_interrupt_that_lasts_until_acknowledged() {
    let board = Board::bare(false);
    board.start(0, 1);
    let first = draw(&board);
    assert!(first.len() == 64 && first != draw(&board));
    assert!(board.read(INTERRUPT) == 1 && board.rose(1));
    board.write(ACKNOWLEDGE, 1);
    assert!(board.read(INTERRUPT) == 0 && !board.rose(1));

    draw(&board);
    assert!(board.rose(1));
    *crate::sys::sync::lock(&board.raised.acks) = 1;
    draw(&board);
    assert!(board.rose(1) && board.read(INTERRUPT) == 1);
    *crate::sys::sync::lock(&board.raised.acks) = 1;
    assert_eq!(board.read(INTERRUPT), 0);
}

#[test]
fn interrupts_come_only_when_asked_for_even_as_indices_wrap() {
    let board = Board::bare(false);
    board.start(0, 1);
    board.put(avail(0), &[1, 0]);
    draw(&board);
    assert!(!board.rose(1));

    board.start(EVENT_IDX, 1);
    board.put(avail(0) + 4 + 2 * u64::from(SIZE), &2u16.to_le_bytes());
    for count in 1..=0x1_0004u32 {
        board.offer(0, 0, &[(DATA, 0, WRITE, 0)]);
        board.notify(0);
        assert_eq!(board.rose(1), count & 0xffff == 3, "after {count}");
        board.write(ACKNOWLEDGE, 1);
    }
}

#[test]
fn features_that_were_not_offered_are_refused() {
    let board = Board::bare(false);
    board.start(1 << 34, 1);
    assert_eq!(board.read(STATUS) & 8, 0);
}

#[test]
fn a_queue_that_is_not_ready_is_left_alone() {
    let board = Board::bare(false);
    board.start(0, 0);
    assert!(!board.needs_reset());

    board.start(0, 1);
    draw(&board);
    board.write(VIRTIO_BASE + 0x44, 0);
    board.put(table(0), &[7; 0x3000]);
    board.notify(0);
    assert!(board.get(table(0), 0x3000) == [7; 0x3000]);
}

#[test]
fn a_broken_chain_stops_the_device_until_it_is_reset() {
    let broken: [&[Descriptor]; 8] = [
        &[(DATA, 8, WRITE | NEXT, 0)],
        &[(DATA, 8, WRITE | NEXT, SIZE)],
        &[(0x1000, 8, WRITE, 0)],
        &[(DATA, u32::MAX, WRITE, 0)],
        &[(u64::MAX - 3, 8, WRITE, 0)],
        &[(DATA, 8, WRITE | NEXT, 1), (DATA, 8, 0, 0)],
        &[(table(0), 16, INDIRECT, 0)],
        &[(0, 32, INDIRECT, 0)],
    ];
    let board = Board::bare(false);
    for chain in broken {
        board.start(0, 1);
        assert_eq!(draw(&board).len(), 64);
        board.offer(0, 0, chain);
        board.notify(0);
        assert!(
            board.needs_reset() && board.read(INTERRUPT) & 2 != 0,
            "{chain:x?}"
        );
        board.offer(0, 0, &[(DATA, 64, WRITE, 0)]);
        board.notify(0);
        assert_eq!(board.used_count(0), 1);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_reset_recovers_from_any_abuse(
        stores in prop::collection::vec((0..0x44u64, prop_oneof![0..20u32, any::<u32>()]), 0..40),
        scribbles in prop::collection::vec((0..3u64, 0..64u64, any::<u8>()), 0..40),
    ) {
        let board = Board::bare(false);
        board.start(EVENT_IDX, 1);
        board.offer(0, 0, &[(DATA, 8, WRITE | NEXT, 1), (DATA, 8, WRITE, 0)]);
        for (page, offset, byte) in scribbles {
            board.put(RAM_BASE + page * 0x1000 + offset, &[byte]);
        }
        for (register, value) in stores {
            board.write(VIRTIO_BASE + 4 * register, value);
            board.read(VIRTIO_BASE + 4 * register);
            board.notify(0);
        }
        board.start(0, 1);
        prop_assert_eq!(draw(&board).len(), 64);
    }
}
