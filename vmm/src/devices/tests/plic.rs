use super::Board;
use crate::arch::layout::PLIC_BASE;
use crate::sys::sync::lock;

/// The threshold, and then the claim register, of a hart's supervisor context.
fn context(hart: u64) -> u64 {
    PLIC_BASE + 0x20_1000 + 0x2000 * hart
}

fn interrupted(board: &Board) -> Vec<usize> {
    lock(&board.raised.harts).iter().copied().collect()
}

/// Sources 3 and 5, at priorities 1 and 2, are high and enabled for hart 1.
fn busy() -> Board {
    let board = Board::bare(true);
    board.write(PLIC_BASE + 0x2180, 1 << 3 | 1 << 5);
    for (irq, priority) in [(3, 1), (5, 2)] {
        board.write(PLIC_BASE + 4 * u64::from(irq), priority);
        board.devices.plic.as_ref().unwrap().set_line(irq, true);
    }
    board
}

#[test]
fn claims_come_by_priority_and_a_high_line_returns_after_completion() {
    let board = busy();
    assert_eq!(
        (interrupted(&board), board.read(context(0) + 4)),
        (vec![1], 0)
    );
    assert_eq!([(); 3].map(|()| board.read(context(1) + 4)), [5, 3, 0]);
    board.devices.plic.as_ref().unwrap().set_line(5, false);
    for (hart, irq) in [(1, 5), (0, 3), (1, 99)] {
        board.write(context(hart) + 4, irq);
        assert_eq!(interrupted(&board), [0; 0]);
    }
    board.write(context(1) + 4, 3);
    assert_eq!(
        (interrupted(&board), board.read(PLIC_BASE + 0x1000)),
        (vec![1], 1 << 3)
    );
}

#[test]
fn the_threshold_and_a_reset_withdraw_the_interrupt() {
    let board = busy();
    let saved = board.devices.save();
    board.write(context(1), 2);
    assert_eq!(interrupted(&board), [0; 0]);
    board.devices.restore(&saved).unwrap();
    assert_eq!(interrupted(&board), [1]);
    board.devices.reset();
    assert_eq!(interrupted(&board), [0; 0]);
    assert_eq!(board.read(context(2) + 4), 0);
}

#[test]
fn a_request_stays_until_it_is_claimed_though_its_line_falls() {
    let board = busy();
    board.devices.plic.as_ref().unwrap().set_line(5, false);
    assert_eq!(board.read(PLIC_BASE + 0x1000), 1 << 3 | 1 << 5);
    assert_eq!(board.read(context(1) + 4), 5);
    board.write(context(1) + 4, 5);
    assert_eq!(board.read(PLIC_BASE + 0x1000), 1 << 3);
}
