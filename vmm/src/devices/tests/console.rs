use std::io::{Seek, Write};
use std::sync::mpsc;

use super::Board;
use crate::arch::layout::{UART_BASE, UART_IRQ};
use crate::devices::console::{Escape, Input};
use crate::sys::sync::lock;

const IER: u64 = UART_BASE + 1;
const IIR: u64 = UART_BASE + 2;
const MCR: u64 = UART_BASE + 4;
const LSR: u64 = UART_BASE + 5;

fn typed(bytes: &[u8], escape: Option<Escape>) -> Board {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file.rewind().unwrap();
    let board = Board::bare(false);
    lock(&board.devices.uart).input = Input::new(file, escape);
    board
}

#[test]
fn input_outlasts_a_drivers_start_up_a_reset_and_flow_control() {
    let sent: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    let board = typed(&sent, None);
    let mut received = Vec::new();
    for _ in 0..2 {
        board.devices.reset();
        assert_eq!(
            [LSR, UART_BASE, IIR].map(|register| board.read(register) & 1),
            [0, 0, 1]
        );
        board.write(MCR, 0x0b);
        board.write(IER, 1);
        // A driver may take one byte for each interrupt.
        for _ in 0..9_000 {
            assert!(board.is_high(UART_IRQ) && board.read(IIR) & 0xf == 4);
            received.push(board.read(UART_BASE).to_le_bytes()[0]);
        }
    }
    board.write(MCR, 0x09);
    received.push(board.read(UART_BASE).to_le_bytes()[0]);
    assert!(!board.is_high(UART_IRQ) && board.read(LSR) & 1 == 0);
    board.write(MCR, 0x0b);
    let mut rest = [0; 4096];
    let len = board.devices.console_read(&mut rest);
    assert!([&received, &rest[..len]].concat() == sent);
}

#[test]
fn a_guest_that_polls_gets_input() {
    let board = typed(b"a", None);
    assert!((0..8).any(|_| board.read(LSR) & 1 != 0));
    assert_eq!(board.read(UART_BASE), u32::from(b'a'));
}

#[test]
fn the_escape_key_quits_or_passes_through() {
    let (quit, quits) = mpsc::channel();
    let escape = Escape::new(Box::new(move || quit.send(()).unwrap()));
    let board = typed(b"x\x01\x01x\x01b\x01x", Some(escape));
    let mut bytes = [0; 16];
    let len = board.devices.console_read(&mut bytes);
    assert_eq!(
        (&bytes[..len], quits.try_iter().count()),
        (&b"x\x01x\x01b"[..], 1)
    );
}

#[test]
fn what_a_guest_loops_back_does_not_pile_up_as_input_over_resets() {
    let board = typed(b"", None);
    board.write(MCR, 0x10);
    (0..64).for_each(|byte| board.write(UART_BASE, byte));
    board.devices.reset();
    assert_eq!(board.devices.console_read(&mut [0; 64]), 0);
}
