//! What must not compile. The test suite builds this with `--cfg misuse`, and expects exactly the
//! errors that the comments name, on their lines.

#![allow(dead_code)]

use core::cell::Cell;
use core::sync::atomic::{AtomicU8, AtomicU64};

use super::{Pair, PerCpu, ThisCpu, hart_read, hart_write, per_cpu};
use crate::preempt::{IrqGuard, Pinned, PreemptGuard};
use crate::sched::Task;

per_cpu! {
    static BYTE: AtomicU8 = AtomicU8::new(0);
    static PAIR: Pair = Pair::new(0);
}

static ORDINARY: AtomicU64 = AtomicU64::new(0);

fn the_right_way() {
    BYTE.this_cpu().add(1);
    hart_write!(BYTE, hart_read!(BYTE));
    let guard = PreemptGuard::new();
    let _ = (BYTE.get(&guard), BYTE.pinned(&guard).read());
    let _ = PAIR.this_cpu().cmpxchg128(0, 1);
}

fn use_the_template_itself() {
    BYTE.into_inner(); // error E0599
}

fn make_a_variable_outside_the_template() {
    PerCpu::in_template(AtomicU8::new(0)); // error E0133
}

fn share_what_a_handler_could_tear(_: &PerCpu<Cell<u8>>) {} // error E0277

fn operate_at_the_wrong_width() {
    BYTE.this_cpu().add(1_u64); // error E0308
}

fn add_to_what_is_no_word() {
    PAIR.this_cpu().add(1); // error E0599
}

fn exchange_128_bits_of_a_byte() {
    BYTE.this_cpu().cmpxchg128(0, 1); // error E0599
}

fn reach_an_ordinary_static_through_gp() {
    PerCpu::bytes(&ORDINARY); // error E0308
}

fn borrow_without_a_guard() {
    BYTE.get(&()); // error E0277
}

fn borrow_past_the_guard() -> &'static AtomicU8 {
    BYTE.get(&PreemptGuard::new()) // error E0515
}

fn skip_the_record_past_the_guard() {
    let guard = IrqGuard::new();
    let byte: ThisCpu<_, false> = BYTE.pinned(&guard);
    drop(guard); // error E0505
    byte.add(1);
}

fn hand_a_guard_to_another_task() {
    let guard = PreemptGuard::new();
    Task::new(move || drop(guard)); // error E0277
}
