//! Harts: who they are, and what they do when they have nothing to do.

mod hotplug;
mod suspend;

use core::arch::asm;
use core::fmt;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU8, AtomicUsize};

use crate::boot::machine;
use crate::percpu::{self, hart_read, hart_write, per_cpu};
use crate::preempt::{self, IrqGuard};
use crate::{mm, sched, time, trap};
pub use hotplug::Topology;
pub use suspend::suspend;

per_cpu! {
    static ID: AtomicUsize = AtomicUsize::new(0);
    static RESTING: AtomicU8 = AtomicU8::new(0);
}

/// A hart that the machine has, online or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hart(usize);

impl Hart {
    pub fn new(id: usize) -> Option<Self> {
        machine().harts.binary_search(&id).ok().map(|_| Self(id))
    }

    /// Where the caller runs. For a task that is free to move, it may be stale at once.
    pub fn this() -> Self {
        Self(hart_read!(ID))
    }

    pub fn id(self) -> usize {
        self.0
    }

    /// One above the highest ID.
    pub fn id_limit() -> usize {
        machine().harts.last().map_or(0, |last| last + 1)
    }

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        machine().harts.iter().map(|&id| Self(id))
    }

    pub fn online() -> impl Iterator<Item = Self> + Clone {
        Self::all().filter(|&hart| sched::queue_is_open(hart))
    }

    /// The online hart with the highest ID.
    pub fn last() -> Self {
        Self::online().last().unwrap_or(Self::this())
    }

    /// The first online hart whose ID is at least `id`, going round.
    pub fn online_from(id: usize) -> Self {
        let harts = &machine().harts;
        let (earlier, later) = harts.split_at(harts.partition_point(|&other| other < id));
        let mut round = later.iter().chain(earlier).map(|&id| Self(id));
        let found = round.find(|&hart| sched::queue_is_open(hart));
        found.unwrap_or_else(Self::this)
    }

    /// The next online hart, which is this one if there is no other.
    pub fn next(self) -> Self {
        Self::online_from(self.0 + 1)
    }

    /// Fills in the hart's block, before it first starts.
    pub fn prepare(self) {
        ID.on(self).store(self.0, Relaxed);
        sched::create_idle_task(self);
    }
}

impl fmt::Display for Hart {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "hart {}", self.0)
    }
}

/// Sets the registers that a hart loses when it is stopped.
fn set_up(irq: &IrqGuard) {
    trap::install();
    mm::paging::switch_to(None);
    time::reprogram(irq);
}

/// The idle task.
#[unsafe(export_name = "hart_main")]
pub extern "C" fn main() -> ! {
    // SAFETY: the hart has just started.
    let mut irq = unsafe { IrqGuard::inherited() };
    set_up(&irq);
    percpu::isa::probe_this_hart();
    sched::open_queue(Hart::this());
    // Tasks may have been queued before interrupts could announce them.
    preempt::set_need_resched(true);
    loop {
        drop(irq);
        irq = IrqGuard::new();
        if !sched::queue_is_open(Hart::this()) {
            hotplug::stop(irq);
        }
        resting(wait_for_interrupt);
    }
}

/// Returns when an interrupt is pending, even one that is masked, and perhaps sooner.
#[inline(always)]
pub fn wait_for_interrupt() {
    // SAFETY: it only waits.
    unsafe { asm!("wfi", options(nostack)) };
}

fn resting<T>(wait: impl FnOnce() -> T) -> T {
    hart_write!(RESTING, 1);
    let result = wait();
    hart_write!(RESTING, 0);
    result
}

/// Whether the interrupted code has interrupts off only because it waits for one.
pub fn is_resting() -> bool {
    hart_read!(RESTING) != 0
}
