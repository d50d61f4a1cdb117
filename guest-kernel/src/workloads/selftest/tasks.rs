//! The preempt count, the scheduler and user tasks.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;

use vsbi::abi::Error;

use super::Needs::{Nothing, TwoHarts};
use super::{PATIENCE, Test, eventually, expect_eq};
use crate::hart::{Hart, Topology};
use crate::mm::paging::USER_STACK;
use crate::preempt::{self, IrqGuard, Pinned, PreemptGuard};
use crate::sched::{self, Pipe, Placement, Task};
use crate::user::{Child, Ending, programs};
use crate::workloads::{Result, ensure};
use crate::{csr, mm, sbi, time};

pub const TESTS: &[Test] = &[
    Test(
        "preempt/wake-up-under-preempt-guard",
        Nothing,
        wake_up_under::<PreemptGuard>,
    ),
    Test(
        "preempt/wake-up-under-irq-guard",
        Nothing,
        wake_up_under::<IrqGuard>,
    ),
    Test(
        "preempt/interrupt-under-guard",
        Nothing,
        interrupt_under_guard,
    ),
    Test("preempt/guards-in-any-order", Nothing, guards_in_any_order),
    Test("sched/timer-preemption", Nothing, timer_preemption),
    Test("sched/roaming", Nothing, roaming),
    Test(
        "sched/pipe-blocks-both-ways",
        Nothing,
        pipe_blocks_both_ways,
    ),
    Test("sched/offline-and-online", TwoHarts, offline_and_online),
    Test("user/relay", Nothing, user_relay),
    Test("user/faults", Nothing, user_faults),
    Test("user/memory-is-returned", Nothing, memory_is_returned),
];

/// A task that sets a flag once it is unparked. Returns when it is parked.
fn sleeper() -> Result<(Arc<Task>, Arc<AtomicUsize>)> {
    let stage = Arc::new(AtomicUsize::new(0));
    let theirs = stage.clone();
    let task = Task::new(move || {
        theirs.store(1, SeqCst);
        sched::park();
        theirs.store(2, SeqCst);
    });
    let task = task.start_on(Hart::this());
    eventually("a task to start", || stage.load(SeqCst) == 1)?;
    sched::yield_now();
    Ok((task, stage))
}

/// The woken task runs when the outermost guard ends: not before, and with no further interrupt.
fn wake_up_under<G: Pinned>() -> Result {
    // Without a tick, only the guard's end can notice the wake-up.
    sched::set_slice(PATIENCE);
    let stages = sleeper().map(|(task, stage)| {
        let (outer, inner) = (G::new(), G::new());
        task.unpark();
        drop(inner);
        let inside = stage.load(SeqCst);
        drop(outer);
        [inside, stage.load(SeqCst)]
    });
    sched::set_slice(sched::USUAL_SLICE);
    sched::yield_now();
    expect_eq!(stages?, [1, 2]);
    Ok(())
}

/// An interrupt's request survives the guard's own stores to the count.
fn interrupt_under_guard() -> Result {
    let guard = PreemptGuard::new();
    let deadline = time::after(PATIENCE);
    while !preempt::need_resched() && time::now() < deadline {
        drop(PreemptGuard::new());
    }
    ensure!(preempt::need_resched(), "the slice never ended");
    expect_eq!(preempt::depths(), 1);
    drop(guard);
    ensure!(!preempt::need_resched(), "the request outlived the guard");
    Ok(())
}

fn guards_in_any_order() -> Result {
    let interrupts_on = || csr::read!("sstatus") & csr::SSTATUS_SIE != 0;
    let (first, second) = (IrqGuard::new(), IrqGuard::new());
    drop(first);
    expect_eq!(interrupts_on(), false);
    drop(second);
    expect_eq!(interrupts_on(), true);
    Ok(())
}

/// Two tasks on one hart take turns, although neither ever yields.
fn timer_preemption() -> Result {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let play = |side| {
        let deadline = time::after(PATIENCE);
        for turn in (side..6).step_by(2) {
            while TURN
                .compare_exchange(turn, turn + 1, SeqCst, SeqCst)
                .is_err()
                && time::now() < deadline
            {}
        }
    };
    let other = Task::new(move || play(1)).start_on(Hart::this());
    play(0);
    other.join();
    expect_eq!(TURN.load(SeqCst), 6);
    Ok(())
}

fn roaming() -> Result {
    static VISITED_ALL: AtomicBool = AtomicBool::new(false);
    let task = Task::new(|| {
        let (mut unseen, deadline): (Vec<_>, _) = (Hart::all().collect(), time::after(PATIENCE));
        while !unseen.is_empty() && time::now() < deadline {
            unseen.retain(|&hart| hart != Hart::this());
        }
        VISITED_ALL.store(unseen.is_empty(), SeqCst);
    });
    task.start(Placement::Roaming).join();
    ensure!(VISITED_ALL.load(SeqCst), "a roaming task missed a hart");
    Ok(())
}

/// Across harts, if there are two.
fn pipe_blocks_both_ways() -> Result {
    const BYTES: usize = 3 * Pipe::CAPACITY;
    let pipe = Pipe::new();
    let theirs = pipe.clone();
    let writer = Task::new(move || {
        (0..BYTES).for_each(|index| assert!(theirs.write(&[(index % 251) as u8]) == 1));
        theirs.close();
    });
    let writer = writer.start_on(Hart::this().next());
    eventually("a full pipe", || pipe.written() >= Pipe::CAPACITY as u64)?;
    sched::sleep(Duration::from_millis(5));
    expect_eq!(pipe.written() as usize, Pipe::CAPACITY);

    let (mut buffer, mut received) = ([0; 100], 0);
    while let count @ 1.. = pipe.read(&mut buffer) {
        for &byte in &buffer[..count] {
            expect_eq!(usize::from(byte), received % 251);
            received += 1;
        }
    }
    writer.join();
    expect_eq!([received, pipe.write(&[0])], [BYTES, 0]);
    Ok(())
}

/// Each hart in turn, the caller's too. A task that is placed there moves away, and comes back.
fn offline_and_online() -> Result {
    static SEEN_ON: AtomicUsize = AtomicUsize::new(usize::MAX);
    static STOP: AtomicBool = AtomicBool::new(false);
    let resident = Task::new(|| {
        while !STOP.load(SeqCst) {
            SEEN_ON.store(Hart::this().id(), SeqCst);
            sched::sleep(Duration::from_millis(1));
        }
    });
    let resident = resident.start(Placement::Roaming);
    let seen_on = |hart: Hart| eventually("a task to move", || SEEN_ON.load(SeqCst) == hart.id());

    let topology = Topology::lock();
    for hart in Hart::all() {
        resident.place(Placement::On(hart));
        seen_on(hart)?;
        topology.take_offline(hart)?;
        expect_eq!(sbi::hart_is_stopped(hart), true);
        expect_eq!(topology.take_offline(hart), Err(Error::InvalidState));
        seen_on(hart.next())?;
        topology.bring_online([hart].into_iter())?;
        seen_on(hart)?;
    }
    STOP.store(true, SeqCst);
    resident.join();
    sched::yield_now();
    Ok(())
}

fn user_relay() -> Result {
    let pipes = [Pipe::new(), Pipe::new()];
    let relay = Child::spawn(programs::relay, 0, &pipes, Placement::Roaming);
    for byte in 0..100 {
        let mut back = [0];
        pipes[0].write(&[byte]);
        expect_eq!([pipes[1].read(&mut back), back[0].into()], [1, byte.into()]);
    }
    pipes[0].close();
    expect_eq!(relay.wait(), Ending::Exited(100));
    Ok(())
}

fn user_faults() -> Result {
    const LOAD_PAGE_FAULT: Ending = Ending::Killed(13);
    let load = |address| Child::spawn(programs::load, address, &[], Placement::Roaming).wait();
    expect_eq!(load(USER_STACK.start), Ending::Exited(0));
    expect_eq!(load(USER_STACK.start - 8), LOAD_PAGE_FAULT);
    expect_eq!(load(mm::linker_symbol!(__image_start)), LOAD_PAGE_FAULT);
    expect_eq!(load(0), LOAD_PAGE_FAULT);
    Ok(())
}

fn memory_is_returned() -> Result {
    let before = mm::heap::bytes_in_use();
    for _ in 0..20 {
        let place = Placement::On(Hart::this());
        Child::spawn(programs::load, USER_STACK.start, &[], place).wait();
    }
    // Less than a page for each of them, which leaves room for queues that have grown.
    eventually("memory", || {
        mm::heap::bytes_in_use() < before + 2 * mm::PAGE
    })
}
