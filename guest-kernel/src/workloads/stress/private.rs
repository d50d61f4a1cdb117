//! Checks that each operation lands on the hart that runs it.
//!
//! Sums cannot: an addition to the wrong hart's copy leaves them right. So a worker takes the
//! contents of some per-CPU cells along whenever it is switched out, leaves poison behind, and
//! unpacks them where it is switched in. If every operation uses the hart it is on, the cells behave
//! like the worker's own variables, and a plain model predicts every result. One that strays reads
//! poison, or spoils it.

use alloc::sync::Arc;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use fastrand::Rng;

use super::shared;
use crate::hart::Hart;
use crate::percpu::isa::{self, ZACAS};
use crate::percpu::{Outlined, Pair, PerCpu, Refused, Word, per_cpu, this_cpu_cmpxchg128};
use crate::preempt::{self, IrqGuard};
use crate::sched::{Placement, Switch, Task};

/// Enough for a byte in each position of a word.
const LANES: usize = 4;
const POISON: u64 = 0xa5a5_a5a5_a5a5_a5a5;
const PAIR_POISON: u128 = (POISON as u128) << 64 | POISON as u128;

per_cpu! {
    static BYTES: [AtomicU8; LANES] = [const { AtomicU8::new(POISON as u8) }; _];
    static HALVES: [AtomicU16; LANES] = [const { AtomicU16::new(POISON as u16) }; _];
    static WORDS: [AtomicU32; LANES] = [const { AtomicU32::new(POISON as u32) }; _];
    static DOUBLES: [AtomicU64; LANES] = [const { AtomicU64::new(POISON) }; _];
    static PAIR: Pair = Pair::new(PAIR_POISON);
}

/// The cells' contents while their worker is switched out.
struct Luggage {
    words: [[AtomicU64; LANES]; 4],
    pair: Pair,
}

impl Luggage {
    fn carry(&self, switch: Switch, irq: &IrqGuard) {
        carry(BYTES.get(irq), &self.words[0], switch);
        carry(HALVES.get(irq), &self.words[1], switch);
        carry(WORDS.get(irq), &self.words[2], switch);
        carry(DOUBLES.get(irq), &self.words[3], switch);
        let pair = PAIR.get(irq);
        if switch == Switch::In {
            expect_poison(pair.peek() == PAIR_POISON);
            pair.poke(self.pair.peek());
        } else {
            self.pair.poke(pair.peek());
            pair.poke(PAIR_POISON);
        }
    }
}

fn carry<W: Word>(cells: &[W; LANES], packed: &[AtomicU64; LANES], switch: Switch) {
    for (cell, packed) in cells.iter().zip(packed) {
        if switch == Switch::In {
            expect_poison(cell.peek() == POISON & W::MASK);
            cell.poke(packed.peek());
        } else {
            packed.poke(cell.peek());
            cell.poke(POISON);
        }
    }
}

fn expect_poison(intact: bool) {
    assert!(
        intact,
        "an operation landed on {} from elsewhere",
        Hart::this()
    );
}

/// Starts a roaming task that does this many operations, a quarter of them on shared counters.
pub fn worker(mut random: Rng, operations: u64) -> Arc<Task> {
    let mut task = Task::new(move || {
        let (mut words, mut pair) = ([[0; LANES]; 4], 0);
        for _ in 0..operations {
            match random.u64(..) >> 60 {
                0..3 => step(&BYTES, &mut words[0], &mut random),
                3..6 => step(&HALVES, &mut words[1], &mut random),
                6..8 => step(&WORDS, &mut words[2], &mut random),
                8..11 => step(&DOUBLES, &mut words[3], &mut random),
                11 => step_pair(&mut pair, &mut random),
                _ => shared::bump(&mut random),
            }
        }
    });
    let luggage = Luggage {
        words: Default::default(),
        pair: Pair::new(0),
    };
    task.notifier = Some(alloc::boxed::Box::new(move |switch, irq| {
        luggage.carry(switch, irq)
    }));
    task.start(Placement::Roaming)
}

/// Does one operation on one cell, and the same on its model.
fn step<W: Outlined>(cells: &PerCpu<[W; LANES]>, models: &mut [u64; LANES], random: &mut Rng) {
    let (choice, bits) = (random.u64(..) as usize, random.u64(..) & W::MASK);
    let (lane, operation) = (choice % LANES, (choice >> 8) % 9);
    let (cell, old, value) = (cells.at(lane), models[lane], W::narrow(bits));
    let sum = old.wrapping_add(bits) & W::MASK;
    // Every other compare-and-exchange is meant to fail.
    let hit = choice & LANES == 0;
    let (mut guess, exchanged) = match hit {
        true => (W::narrow(old), bits),
        false => (W::narrow(!old), old),
    };
    let expect = |found: W::Value, expected: u64| {
        let found = W::widen(found);
        assert!(
            found == expected,
            "operation {operation} on {} bytes gave {found:#x}, not {expected:#x}",
            W::BYTES
        );
    };
    match operation {
        0 => expect(W::read(cell), old),
        1 => W::write(cell, value),
        2 => W::add(cell, value),
        3 => W::and(cell, value),
        4 => W::or(cell, value),
        5 => expect(W::add_return(cell, value), sum),
        6 => expect(W::xchg(cell, value), old),
        7 => expect(W::cmpxchg(cell, guess, value), old),
        _ => {
            let stored = W::try_cmpxchg(cell, &mut guess, value);
            expect(guess, old);
            assert!(stored == hit, "try_cmpxchg misreported");
        }
    }
    models[lane] = [
        old,
        bits,
        sum,
        old & bits,
        old | bits,
        sum,
        bits,
        exchanged,
        exchanged,
    ][operation];
}

fn step_pair(model: &mut u128, random: &mut Rng) {
    let new = random.u128(..);
    let (guess, expected) = match new & 1 {
        0 => (*model, Ok(())),
        _ => (!*model, Err(Refused::Found(*model))),
    };
    // As if a task had been woken meanwhile, which the fallback must act on as it ends.
    if new & 0xff0 == 0 {
        preempt::set_need_resched(true);
    }
    let result = this_cpu_cmpxchg128(&PAIR, guess, new);
    assert!(result == expected, "cmpxchg128 met another hart's pair");
    if result.is_ok() {
        *model = new;
    }
    // What a handler meets inside the fallback, which a storm hits too seldom for a sweep.
    if new & 0b1110 == 0 && !isa::has(ZACAS) {
        let nested = |_: &Pair| this_cpu_cmpxchg128(&PAIR, *model, 0);
        assert!(PAIR.this_cpu().exclusively(nested) == Ok(Err(Refused::Busy)));
    }
}
