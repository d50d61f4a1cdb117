//! Backtraces, the watchdog and the profiler.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use super::Needs::{Nothing, Overflows, TwoHarts};
use super::{PATIENCE, Test, eventually, expect_eq};
use crate::debug::{Backtracer, CallChain, Watchdog, function_at};
use crate::hart::{Hart, Topology};
use crate::mm::paging::USER_STACK;
use crate::perf::{Buffers, Plan, Profiler, Route};
use crate::sched::{self, Pipe, Placement};
use crate::trap::Frame;
use crate::user::{Child, Ending, programs};
use crate::workloads::shares::Load;
use crate::workloads::{Result, demo, ensure};

pub const TESTS: &[Test] = &[
    Test(
        "backtrace/all-harts-with-one-hung",
        TwoHarts,
        backtrace_of_a_hung_hart,
    ),
    Test(
        "backtrace/wild-frame-pointers",
        Nothing,
        wild_frame_pointers,
    ),
    Test("watchdog/finds-a-hard-lockup", Overflows, watchdog),
    Test("profiler/user-stack-by-timer", Nothing, || {
        user_stack(Route::Timer)
    }),
    Test("profiler/user-stack-by-sse", Overflows, || {
        user_stack(Route::Overflow)
    }),
    Test(
        "profiler/chains-cross-system-calls",
        Nothing,
        chains_cross_system_calls,
    ),
    Test("profiler/saturated-by-timer", Nothing, || {
        saturated(Route::Timer)
    }),
    Test("profiler/saturated-by-sse", Overflows, || {
        saturated(Route::Overflow)
    }),
    Test("profiler/follows-hotplug", TwoHarts, follows_hotplug),
];

fn is_in(pc: usize, function: &str) -> bool {
    function_at(pc).is_some_and(|(name, _)| name.ends_with(function))
}

/// How many reports there were, and how many of them named the hang.
static REPORTS: AtomicUsize = AtomicUsize::new(0);
static HANGS: AtomicUsize = AtomicUsize::new(0);

fn check_and_release(frame: &Frame) {
    let mut chain = CallChain::of(frame);
    let named = chain.any(|pc| is_in(pc, "::wait_for_device"))
        && chain
            .next()
            .is_some_and(|pc| is_in(pc, "::flush_disk_cache"));
    HANGS.fetch_add(usize::from(named && !frame.interrupts_were_on()), SeqCst);
    REPORTS.fetch_add(1, SeqCst);
    demo::release(frame);
}

fn take_reports() -> [usize; 2] {
    [REPORTS.swap(0, SeqCst), HANGS.swap(0, SeqCst)]
}

fn backtrace_of_a_hung_hart() -> Result {
    let backtracer = Backtracer::install(check_and_release)?;
    let hung = demo::hang_on(Hart::last(), |_| ());
    expect_eq!(backtracer.all_harts(PATIENCE).len(), 0);
    hung.join();
    expect_eq!(take_reports(), [Hart::all().count(), 1]);
    Ok(())
}

fn wild_frame_pointers() -> Result {
    let length = |fp| {
        CallChain::of(&Frame {
            fp,
            pc: 4,
            ..Frame::default()
        })
        .count()
    };
    for fp in [
        0,
        8,
        0x8000_0010,
        0x8020_0013,
        USER_STACK.end,
        1 << 40,
        usize::MAX - 7,
    ] {
        expect_eq!(length(fp), 1);
    }
    let mut circle = [0, 4];
    circle[0] = circle.as_ptr_range().end as usize;
    expect_eq!(length(core::hint::black_box(&circle)[0]), 32);
    Ok(())
}

/// It spares harts that are idle, or busy with interrupts off most of the time.
fn watchdog() -> Result {
    let _watchdog = Watchdog::start(Duration::from_millis(125), check_and_release)?;
    let load = Load::on([Hart::this()].into_iter());
    sched::sleep(Duration::from_millis(200));
    drop(load);
    expect_eq!(take_reports(), [0, 0]);
    demo::hang_on(Hart::last(), |_| ()).join();
    expect_eq!(take_reports(), [1, 1]);
    Ok(())
}

fn profile(route: Route, rate: u64, hart: Hart, ring: usize) -> Result<Profiler> {
    let (hart, user_stack) = (Some(hart), 1024);
    Ok(Profiler::start(
        Plan { route, rate, hart },
        Buffers { ring, user_stack },
    )?)
}

/// The copy ends at the first absent page, and does not bring it in.
fn user_stack(route: Route) -> Result {
    let (hart, pipe) = (Hart::last(), [Pipe::new()]);
    let mut profiler = profile(route, 499, hart, 64 * 1024)?;
    let child = Child::spawn(
        programs::sparse_stack,
        10_000_000,
        &pipe,
        Placement::On(hart),
    );
    let (mut right, mut whole) = (0, 0);
    let waited = eventually("samples in user mode", || {
        profiler.drain(&mut |sample| {
            if let [pc, caller, ..] = *sample.chain
                && is_in(pc, "::below_a_hole")
                && is_in(caller, "::sparse_stack")
                && sample.user_stack.first() == Some(&programs::STACK_MARK)
            {
                whole += 1;
                right += usize::from(size_of_val(sample.user_stack) == programs::STACK_BEFORE_HOLE);
            }
        });
        whole >= 20
    });
    pipe[0].close();
    expect_eq!(child.wait(), Ending::Exited(0));
    expect_eq!(right, whole);
    waited
}

/// A sample in the kernel carries on through trap entry into the program, and has its stack.
fn chains_cross_system_calls() -> Result {
    let (hart, pipe) = (Hart::last(), Pipe::new());
    let mut profiler = profile(Route::Timer, 499, hart, 64 * 1024)?;
    pipe.write(&[0]);
    let child = Child::spawn(
        programs::relay,
        0,
        &[pipe.clone(), pipe.clone()],
        Placement::On(hart),
    );
    let mut found = false;
    let waited = eventually("a sample in a system call", || {
        profiler.drain(&mut |sample| {
            found |= matches!(*sample.chain, [_, .., entry, program]
                if is_in(entry, "trap_entry") && is_in(program, "::relay"))
                && !sample.user_stack.is_empty();
        });
        found
    });
    pipe.close();
    child.wait();
    waited
}

/// At a rate that no machine can serve, into a ring that no one empties, work goes on.
fn saturated(route: Route) -> Result {
    let hart = Hart::last();
    let load = Load::on([hart].into_iter());
    let mut profiler = profile(route, 1_000_000, hart, 1024)?;
    let goal = load.rounds() + 3;
    eventually("progress, throttling and losses", || {
        load.rounds() >= goal && profiler.throttled() > 0 && profiler.lost() > 0
    })?;
    let mut kept = 0;
    profiler.drain(&mut |_| kept += 1);
    ensure!(kept > 0, "the full ring held no sample");
    Ok(())
}

fn follows_hotplug() -> Result {
    let hart = Hart::last();
    let route = Overflows.lack().map_or(Route::Overflow, |_| Route::Timer);
    let mut profiler = profile(route, 499, hart, 64 * 1024)?;
    Topology::lock().take_offline(hart)?;
    profiler.drain(&mut |_| ());
    Topology::lock().bring_online([hart].into_iter())?;
    let (_load, mut samples) = (Load::on([hart].into_iter()), 0);
    eventually("samples from a restarted hart", || {
        profiler.drain(&mut |_| samples += 1);
        samples >= 5
    })
}
