//! Per-CPU operations.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use vsbi::abi::sse::{EventId, Function};

use super::Needs::{Extensions, Nothing, TwoHarts};
use super::{Test, expect_eq, handle, interrupt_self};
use crate::hart::{Hart, Topology};
use crate::percpu::isa::{self, ZABHA, ZACAS};
use crate::percpu::{
    self, BatchedCounter, Outlined, Pair, PerCpu, Refused, Word, hart_read, hart_write, operation,
    per_cpu, this_cpu_cmpxchg128,
};
use crate::sched::{self, Placement};
use crate::workloads::{Result, ensure};
use crate::{csr, sse};

pub const TESTS: &[Test] = &[
    Test("percpu/fallbacks", Nothing, || {
        isa::without(ZABHA | ZACAS, all_operations)
    }),
    Test("percpu/zabha", Extensions(ZABHA), || {
        isa::without(ZACAS, all_operations)
    }),
    Test("percpu/zacas", Extensions(ZACAS), || {
        isa::without(ZABHA, all_operations)
    }),
    Test(
        "percpu/zabha-with-zacas",
        Extensions(ZABHA | ZACAS),
        all_operations,
    ),
    Test("percpu/cmpxchg128-fallback-under-sse", Nothing, || {
        isa::without(ZACAS, busy_pair)
    }),
    Test("percpu/through-gp", Nothing, through_gp),
    Test("percpu/batched-counter", Nothing, batched_counter),
    Test("percpu/repair-after-migration", TwoHarts, || {
        migrate_inside_an_operation(false)
    }),
    Test("percpu/repair-after-an-event", TwoHarts, || {
        migrate_inside_an_operation(true)
    }),
];

per_cpu! {
    static BYTES: [AtomicU8; 4] = [const { AtomicU8::new(0) }; _];
    static HALVES: [AtomicU16; 4] = [const { AtomicU16::new(0) }; _];
    static WORDS: [AtomicU32; 4] = [const { AtomicU32::new(0) }; _];
    static DOUBLES: [AtomicU64; 4] = [const { AtomicU64::new(0) }; _];
    static PAIR: Pair = Pair::new(0);
    static MARK: AtomicU64 = AtomicU64::new(0);
    static NARROW_MARK: AtomicU16 = AtomicU16::new(0);
    static BALANCE: AtomicU64 = AtomicU64::new(0);
}

fn all_operations() -> Result {
    operations(&BYTES)?;
    operations(&HALVES)?;
    operations(&WORDS)?;
    operations(&DOUBLES)?;

    // A zero half must not turn into the register x0, which would stand for both.
    let mut old = PAIR.on(Hart::this()).peek();
    for new in [7, 9 << 64, u128::MAX, 0] {
        for wrong in [old ^ 1, old ^ 1 << 64] {
            ensure!(
                this_cpu_cmpxchg128(&PAIR, wrong, new) == Err(Refused::Found(old)),
                "a wrong guess passed"
            );
        }
        ensure!(
            this_cpu_cmpxchg128(&PAIR, old, new).is_ok(),
            "a right guess failed"
        );
        ensure!(
            PAIR.on(Hart::this()).peek() == new,
            "cmpxchg128 stored something else"
        );
        old = new;
    }
    Ok(())
}

/// Each operation in each lane, with carries and sign bits, beside neighbours that must not change.
fn operations<W: Outlined>(cells: &PerCpu<[W; 4]>) -> Result {
    let (top, copies) = (!(W::MASK >> 1) & W::MASK, cells.on(Hart::this()));
    for (lane, fill) in (0..4).flat_map(|lane| [(lane, 0), (lane, W::MASK)]) {
        copies.iter().for_each(|copy| copy.poke(fill));
        let (cell, of, bits) = (cells.at(lane), W::narrow, W::widen);
        W::write(cell, of(W::MASK));
        expect_eq!(bits(W::read(cell)), W::MASK);
        W::add(cell, of(3));
        expect_eq!(bits(W::add_return(cell, of(top))), top | 2);
        W::or(cell, of(0x1c));
        W::and(cell, of(top | 0x0b));
        expect_eq!(bits(W::xchg(cell, of(top | 1))), top | 0x0a);
        expect_eq!(bits(W::cmpxchg(cell, of(1), of(5))), top | 1);
        expect_eq!(bits(W::cmpxchg(cell, of(top | 1), of(top))), top | 1);
        let mut guess = of(0);
        expect_eq!(W::try_cmpxchg(cell, &mut guess, of(6)), false);
        expect_eq!(W::try_cmpxchg(cell, &mut guess, of(7)), true);
        for (index, copy) in copies.iter().enumerate() {
            expect_eq!(copy.peek(), if index == lane { 7 } else { fill });
        }
    }
    Ok(())
}

/// A handler is refused while it has interrupted the fallback, and only then.
fn busy_pair() -> Result {
    PAIR.on(Hart::this()).poke(1);
    let _event = handle(EventId::LOCAL_SOFTWARE, 0, |_| {
        let refused = this_cpu_cmpxchg128(&PAIR, 1, 2) == Err(Refused::Busy);
        hart_write!(MARK, refused.into());
    })?;
    let outcome = || [hart_read!(MARK), PAIR.on(Hart::this()).peek() as u64];
    let inside = PAIR.this_cpu().exclusively(|_| interrupt_self());
    ensure!(matches!(inside, Ok(Ok(()))), "a task was refused");
    expect_eq!(outcome(), [1, 1]);
    interrupt_self()?;
    expect_eq!(outcome(), [0, 2]);
    Ok(())
}

fn through_gp() -> Result {
    Topology::lock().on_each(|| {
        hart_write!(MARK, !(Hart::this().id() as u64));
        hart_write!(NARROW_MARK, !(Hart::this().id() as u16));
    });
    for hart in Hart::all() {
        expect_eq!(MARK.on(hart).peek(), !(hart.id() as u64));
        let narrow = sched::run_on(hart, || hart_read!(NARROW_MARK));
        expect_eq!(u64::from(narrow), u64::from(!(hart.id() as u16)));
    }
    Ok(())
}

fn batched_counter() -> Result {
    let (counter, harts) = (
        BatchedCounter::new(&BALANCE, 10),
        Hart::all().count() as i64,
    );
    let add_everywhere = |amount| {
        Topology::lock().on_each(|| counter.add(amount));
        [counter.estimate(), counter.sum()]
    };
    expect_eq!(add_everywhere(9), [0, 9 * harts]);
    expect_eq!(add_everywhere(1), [10 * harts, 10 * harts]);
    expect_eq!(add_everywhere(-3), [10 * harts, 7 * harts]);
    expect_eq!(add_everywhere(-20), [-13 * harts, -13 * harts]);
    Ok(())
}

/// Moves to another hart at the worst moment: with the address formed, and the access still to come.
/// With `event_first`, a handler that does an operation of its own runs at that moment too.
fn migrate_inside_an_operation(event_first: bool) -> Result {
    let (from, to) = (Hart::this(), Hart::this().next());
    let _event = handle(EventId::LOCAL_SOFTWARE, 0, |_| {
        NARROW_MARK.this_cpu().add(1)
    })?;
    for hart in [from, to] {
        MARK.on(hart).poke(0);
        NARROW_MARK.on(hart).poke(0);
    }
    let repairs = percpu::REPAIRS.on(to).load(Relaxed);

    crate::preempt::irq_mask();
    let home = sched::with_current(|this| this.place(Placement::On(to)));
    // SAFETY: it adds to a per-CPU word. The call takes no address and changes only a0 and a1. The
    // interrupt that it raises for itself asks for a switch, and interrupts end up on as they were.
    unsafe {
        operation!(
            true,
            core::ptr::from_ref(&MARK),
            [
                "beqz {event_first}, 1f",
                "ecall",
                "1: csrsi sip, {SOFTWARE}",
                "csrsi sstatus, {SIE}",
                "amoadd.d zero, {one}, ({address})",
            ],
            event_first = in(reg) usize::from(event_first),
            one = in(reg) 1,
            SOFTWARE = const csr::SOFTWARE_INTERRUPT,
            SIE = const csr::SSTATUS_SIE,
            inout("a0") EventId::LOCAL_SOFTWARE.0 as usize => _,
            inout("a1") from.id() => _,
            in("a6") Function::Inject as usize,
            in("a7") sse::transport().unwrap_or(0),
        );
    }
    let landed = Hart::this();
    sched::with_current(|this| this.place(home));
    sched::yield_now();

    expect_eq!(landed.id(), to.id());
    expect_eq!(NARROW_MARK.on(from).peek(), event_first.into());
    expect_eq!([MARK.on(from).peek(), MARK.on(to).peek()], [0, 1]);
    ensure!(
        percpu::REPAIRS.on(to).load(Relaxed) > repairs,
        "no repair was counted"
    );
    Ok(())
}
