//! A hart that hangs with interrupts off, and the demonstration built on it.

use alloc::sync::Arc;
use core::hint::black_box;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use super::{Options, Result, require_sse, shares, sleep_for_ever};
use crate::console::println;
use crate::debug::{Backtracer, Watchdog};
use crate::hart::Hart;
use crate::preempt::IrqGuard;
use crate::sched::{self, Task};
use crate::trap::Frame;

const NOBODY: usize = usize::MAX;

/// The ID of the hart that is in [`wait_for_device`], which stays until this changes.
static STUCK: AtomicUsize = AtomicUsize::new(NOBODY);

/// Has a hart hang, and returns once it does. If that is the caller's own, this returns afterwards.
pub fn hang_on(hart: Hart, announce: fn(Hart)) -> Arc<Task> {
    let alone = hart == Hart::this();
    let task = Task::new(move || flush_disk_cache(alone.then_some(announce))).start_on(hart);
    if alone {
        task.join();
    } else {
        sched::poll(Duration::MAX, || STUCK.load(Acquire) != NOBODY);
        announce(hart);
    }
    task
}

/// A driver with a classic bug: it polls with interrupts off, and with no timeout.
#[inline(never)]
fn flush_disk_cache(announce: Option<fn(Hart)>) {
    let _irq = IrqGuard::new();
    wait_for_device(announce);
}

#[inline(never)]
fn wait_for_device(announce: Option<fn(Hart)>) {
    STUCK.store(Hart::this().id(), Release);
    if let Some(announce) = announce {
        announce(Hart::this());
    }
    while black_box(STUCK.load(Acquire)) != NOBODY {}
}

/// For a handler: lets this hart go on, if it is the one that hangs.
pub fn release(_: &Frame) {
    let _ = STUCK.compare_exchange(Hart::this().id(), NOBODY, Release, Acquire);
}

pub fn run(options: &Options) -> Result {
    require_sse()?;
    let comparison = shares::Comparison::new(options)?;
    let backtracer = Backtracer::install(release)?;
    hang_on(Hart::last(), |hart| {
        println!("demo: {hart} is stuck with interrupts off")
    })
    .join();
    drop(backtracer);
    println!("demo: the event reached it, and its handler has set it free");
    println!("");
    comparison.run()?;
    println!("demo: done");
    Ok(())
}

/// Hangs the last hart for good, or until the watchdog finds it and panics.
pub fn hang(options: &Options) -> Result {
    require_sse()?;
    let _backtracer = Backtracer::install(|_| ())?;
    let watchdog = options.flag("watchdog")?;
    let _watchdog = watchdog
        .then(|| Watchdog::start(Duration::from_millis(500), |_| panic!("hard lockup")))
        .transpose()?;
    hang_on(Hart::last(), |hart| {
        println!("hang: {hart} is stuck with interrupts off")
    });
    sleep_for_ever()
}
