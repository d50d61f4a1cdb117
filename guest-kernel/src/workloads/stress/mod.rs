//! A workload that checks itself for as long as it runs, and panics at the first corruption.
//!
//! It runs in rounds. In each, kernel tasks do per-CPU operations and user tasks check their
//! registers and pass bytes through pipes, all roaming from hart to hart. Every offered event has a
//! quiet handler that does per-CPU operations too, so storms may also come from the host.

mod private;
mod shared;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};
use core::time::Duration;

use fastrand::Rng;
use vsbi::abi::sse::EventId;

use super::simple::listen;
use super::{Options, Result, ensure, require_sse};
use crate::console::println;
use crate::hart::{self, Hart, Topology};
use crate::percpu::{self, PerCpu, per_cpu};
use crate::perf::{Plan, Route, Sampler};
use crate::sched::{self, Pipe, Placement, Task};
use crate::user::{Child, Ending, programs};
use crate::{mm, sse, time, trap};

const OPERATIONS_PER_TASK: u64 = 100_000;
const SHORTEST_SLICE: Duration = Duration::from_micros(300);
const STORM_RATE: u64 = 1999;

per_cpu! {
    static EVENTS: AtomicU64 = AtomicU64::new(0);
}

struct Stress {
    /// It stops after the round that reaches both of these, or the duration.
    operations: u64,
    repairs: u64,
    duration: Duration,
    storm: bool,
    hotplug: bool,
}

pub fn run(options: &Options) -> Result {
    require_sse()?;
    let stress = Stress {
        operations: options.number("ops", u64::MAX)?.unwrap_or(u64::MAX),
        repairs: options.number("repairs", u64::MAX)?.unwrap_or(0),
        duration: options.duration()?.unwrap_or(Duration::MAX),
        storm: options.flag("storm")?,
        hotplug: options.flag("hotplug")?,
    };
    stress.run()?;
    println!("stress: passed");
    Ok(())
}

fn on_event() {
    let count = EVENTS.this_cpu().add_return(1);
    shared::bump_from_handler(&mut Rng::with_seed(count));
    if count.is_multiple_of(8) {
        // The event may have interrupted trap entry, which this must not upset.
        trap::breakpoint();
    }
}

fn total(counter: &PerCpu<AtomicU64>) -> u64 {
    Hart::all().map(|hart| counter.on(hart).load(Relaxed)).sum()
}

impl Stress {
    fn run(&self) -> Result {
        sched::set_slice(slice());
        // Overflows land on any instruction, even with one hart, so a storm uses them if it can.
        let plan = Plan {
            route: Route::Overflow,
            rate: STORM_RATE,
            hart: None,
        };
        let overflows = self.storm && sse::offered().any(|id| id == EventId::PMU_OVERFLOW);
        let _sampler = overflows
            .then(|| Sampler::start(plan, |_| on_event()))
            .transpose()?;
        let others = sse::offered().filter(|&id| !overflows || id != EventId::PMU_OVERFLOW);
        let _events = listen(others, |_| on_event())?;
        let _storm = self.storm.then(|| Chore::start(inject_everywhere));
        let _hotplug = self.hotplug.then(|| Chore::start(cycle_a_hart));
        println!("stress: ready");

        let (began, mut reported, mut operations) = (time::now(), time::now(), 0);
        loop {
            operations += round(operations)?;
            let repairs = total(&percpu::REPAIRS);
            let enough = operations >= self.operations && repairs >= self.repairs;
            let done = enough || time::since(began) >= self.duration;
            if done || time::since(reported) >= Duration::from_secs(1) {
                reported = time::now();
                println!(
                    "stress: {operations} operations, {} events, {} migrations, {repairs} repairs, {} hotplugs, {} KiB in use",
                    total(&EVENTS),
                    total(&sched::MIGRATIONS),
                    HOTPLUGS.load(Relaxed),
                    mm::heap::bytes_in_use() >> 10,
                );
            }
            if done {
                return Ok(());
            }
        }
    }
}

/// Short, for many migrations, but on a slow machine not so short that the timer takes all of it.
fn slice() -> Duration {
    let mut naps = [(); 7].map(|()| {
        let start = time::now();
        sched::sleep(SHORTEST_SLICE / 10);
        time::since(start)
    });
    naps.sort_unstable();
    SHORTEST_SLICE.max(3 * naps[naps.len() / 2])
}

/// Returns how many operations it did.
fn round(seed: u64) -> Result<u64> {
    let workers = Hart::all().count() as u64 + 1;
    let start = |index| private::worker(Rng::with_seed(seed + index), OPERATIONS_PER_TASK);
    let tasks: Vec<_> = (0..workers).map(start).collect();

    let checker = Child::spawn(programs::check_registers, 10_000, &[], Placement::Roaming);
    let pipes = [Pipe::new(), Pipe::new()];
    let relay = Child::spawn(programs::relay, 0, &pipes, Placement::Roaming);
    let (sent, mut back) = (seed.to_le_bytes(), [0; 8]);
    pipes[0].write(&sent);
    pipes[0].close();
    let relayed = relay.wait();
    pipes[1].read(&mut back);
    ensure!(
        back == sent,
        "a relay turned {sent:?} into {back:?}: {relayed:?}"
    );

    let ending = checker.wait();
    ensure!(
        ending == Ending::Exited(0),
        "a user register changed: {ending:?}"
    );
    tasks.iter().for_each(|task| task.join());
    shared::audit()?;
    Ok(workers * OPERATIONS_PER_TASK)
}

/// A task that repeats a step until this is dropped.
struct Chore(Arc<AtomicBool>, Arc<Task>);

impl Chore {
    fn start(step: fn(usize)) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let task = Task::new(move || (0..).take_while(|_| !stopped.load(Relaxed)).for_each(step));
        Self(stop, task.start(Placement::Roaming))
    }
}

impl Drop for Chore {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
        self.1.join();
    }
}

fn inject_everywhere(_: usize) {
    let start = time::now();
    // Either may be refused while a hart is changing state, which is no fault.
    for hart in Hart::online() {
        let _ = sse::inject(EventId::LOCAL_SOFTWARE, hart);
    }
    let _ = sse::inject(EventId::GLOBAL_SOFTWARE, Hart::this());
    // In step with the machine's speed, so that the other tasks get on however slow it is.
    sched::sleep(2 * time::since(start));
}

static HOTPLUGS: AtomicU64 = AtomicU64::new(0);

fn cycle_a_hart(turn: usize) {
    const PAUSE: Duration = Duration::from_millis(10);
    sched::sleep(PAUSE);
    hart::suspend().expect("a hart suspends");
    let hart = Hart::online_from(turn % Hart::id_limit());
    let topology = Topology::lock();
    if hart.next() != hart {
        topology.take_offline(hart).expect("a hart goes offline");
        sched::sleep(PAUSE);
        topology
            .bring_online([hart].into_iter())
            .expect("a hart comes back");
        HOTPLUGS.fetch_add(1, Relaxed);
    }
}
