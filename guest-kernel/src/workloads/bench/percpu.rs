//! The cost of each per-CPU operation, beside the ways of protecting it that it replaces.

use core::arch::asm;
use core::hint::black_box;
use core::marker::PhantomData;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::console::println;
use crate::percpu::isa::{self, ZABHA, ZACAS};
use crate::percpu::{Pair, PerCpu, Word, hart_read, hart_write, per_cpu};
use crate::preempt::{Pinned, PreemptGuard};
use crate::workloads::{Options, Result};
use crate::{csr, time};

const ITERATIONS: u64 = 20_000;
const ROUNDS: usize = 15;

per_cpu! {
    static BYTE: AtomicU8 = AtomicU8::new(0);
    static HALF: AtomicU16 = AtomicU16::new(0);
    static WORD: AtomicU32 = AtomicU32::new(0);
    static DOUBLE: AtomicU64 = AtomicU64::new(0);
    static PAIR: Pair = Pair::new(0);
}

/// Linux's `local_irq_save`: three instructions, and so a harder baseline than this kernel's guard.
struct IrqSave(usize, PhantomData<*const ()>);

// SAFETY: interrupts are off while it lives, and the benchmarks do not block.
unsafe impl Pinned for IrqSave {
    #[inline(always)]
    fn new() -> Self {
        let status;
        // SAFETY: holding interrupts back endangers no data.
        unsafe { asm!("csrrci {}, sstatus, {}", out(reg) status, const csr::SSTATUS_SIE) };
        Self(status, PhantomData)
    }
}

impl Drop for IrqSave {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: interrupts are as they were.
        unsafe { csr::change!("csrs", "sstatus", self.0 & csr::SSTATUS_SIE) };
    }
}

/// Repeats the operation in a loop that the compiler can neither unroll nor skip. It gets a word
/// that the compiler knows nothing about.
#[inline(never)]
fn repeat(operation: &impl Fn(u64)) {
    let (mut left, value) = (ITERATIONS, black_box(0));
    while {
        operation(value);
        // SAFETY: it only counts a register down.
        unsafe { asm!("addi {0}, {0}, -1", inout(reg) left, options(nostack, nomem)) };
        left != 0
    } {}
}

/// Picoseconds an iteration, in the round that was least disturbed.
#[inline(never)]
fn best_round(round: &dyn Fn()) -> u64 {
    let timed = |_| {
        let start = time::now();
        round();
        time::since(start).as_nanos() as u64 * 1000 / ITERATIONS
    };
    (0..ROUNDS).map(timed).min().unwrap_or(0)
}

fn measure(operation: impl Fn(u64)) -> u64 {
    best_round(&|| repeat(&operation))
}

#[inline(never)]
fn report(name: &str, bytes: usize, ways: &[&str], costs: &[u64]) {
    let empty = measure(|_| ());
    let (bits, zabha, zacas) = (8 * bytes, isa::has(ZABHA), isa::has(ZACAS));
    for (way, cost) in ways.iter().zip(costs) {
        let cost = cost.saturating_sub(empty);
        println!(
            "percpu operation={name} bits={bits} zabha={zabha} zacas={zacas} way={way} ps={cost}"
        );
    }
}

/// Measures an operation in four ways. The middle two make the very same access under a guard. The
/// last is Linux's generic code, whose plain load and store an SSE handler can come between.
macro_rules! compare {
    ($name:literal, $cell:expr, $bytes:expr, |$this:ident, $value:ident| $atomic:expr, $plain:expr) => {
        let recoverable = measure(|$value| {
            let (_, $this) = ($value, $cell.this_cpu());
            let _ = $atomic;
        });
        let irq = guarded!(IrqSave, $cell, pinned, |$this, $value| $atomic);
        let preempt = guarded!(PreemptGuard, $cell, pinned, |$this, $value| $atomic);
        let plain = guarded!(IrqSave, $cell, get, |$this, $value| $plain);
        let ways = ["recoverable", "irq", "preempt", "plain"];
        report($name, $bytes, &ways, &[recoverable, irq, preempt, plain]);
    };
}

macro_rules! guarded {
    ($guard:ident, $cell:expr, $reach:ident, |$this:ident, $value:ident| $operation:expr) => {
        measure(|$value| {
            let guard = $guard::new();
            let (_, $this) = ($value, $cell.$reach(&guard));
            let _ = $operation;
        })
    };
}

/// A plain compare-and-exchange. The cells hold zero and get zero, so every one succeeds.
#[inline(always)]
fn exchange_if(cell: &impl Word, expected: u64, new: u64) -> bool {
    let equal = cell.peek() == expected;
    if equal {
        cell.poke(new);
    }
    equal
}

fn operations<W: Word>(cell: &PerCpu<W>) {
    let (n, of) = (W::BYTES, W::narrow);
    compare!("read", cell, n, |c, v| c.read(), c.peek());
    compare!("write", cell, n, |c, v| c.write(of(v)), c.poke(v));
    compare!("add", cell, n, |c, v| c.add(of(v)), c.poke(c.peek() + v));
    compare!("and", cell, n, |c, v| c.and(of(v)), c.poke(c.peek() & v));
    compare!("or", cell, n, |c, v| c.or(of(v)), c.poke(c.peek() | v));
    compare!(
        "add_return",
        cell,
        n,
        |c, v| keep(W::widen(c.add_return(of(v)))),
        {
            let sum = c.peek() + v;
            c.poke(sum);
            keep(sum & W::MASK);
        }
    );
    compare!(
        "xchg",
        cell,
        n,
        |c, v| keep(W::widen(c.xchg(of(v)))),
        (keep(c.peek()), c.poke(v))
    );
    compare!(
        "cmpxchg",
        cell,
        n,
        |c, v| c.cmpxchg(of(v), of(v)),
        exchange_if(c, v, v)
    );
    compare!(
        "try_cmpxchg",
        cell,
        n,
        |c, v| keep(c.try_cmpxchg(&mut of(v), of(v)).into()),
        keep(exchange_if(c, v, v).into())
    );
}

/// Makes the compiler produce a result, at no cost of its own.
#[inline(always)]
fn keep(value: u64) {
    // SAFETY: it is empty.
    unsafe { asm!("/* {} */", in(reg) value, options(nostack, nomem)) };
}

pub fn run(_: &Options) -> Result {
    operations(&BYTE);
    operations(&HALF);
    operations(&WORD);
    operations(&DOUBLE);
    compare!(
        "cmpxchg128",
        PAIR,
        16,
        |c, v| c.cmpxchg128(v.into(), v.into()),
        {
            if c.peek() == v.into() {
                c.poke(v.into());
            }
        }
    );
    let read = measure(|_| keep(hart_read!(DOUBLE)));
    let write = measure(|value| hart_write!(DOUBLE, value));
    report("read", 8, &["gp"], &[read]);
    report("write", 8, &["gp"], &[write]);
    Ok(())
}
