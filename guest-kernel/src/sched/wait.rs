//! Waiting for a condition or for a time.

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::time::Duration;

use super::{Task, current, park};
use crate::percpu::per_cpu;
use crate::preempt::IrqGuard;
use crate::sync::{IrqLock, SpinLock};
use crate::time::{self, Alarm};

pub struct WaitQueue(SpinLock<Vec<Arc<Task>>>);

impl WaitQueue {
    pub const fn new() -> Self {
        Self(SpinLock::new(Vec::new()))
    }

    /// Blocks until `done` says so. Whoever makes it true calls [`Self::wake_all`] afterwards.
    pub fn wait_until(&self, mut done: impl FnMut() -> bool) {
        loop {
            // Asking under the lock leaves no gap for a wake-up to fall into.
            let mut waiters = self.0.lock();
            if done() {
                return;
            }
            waiters.push(current());
            drop(waiters);
            park();
        }
    }

    pub fn wake_all(&self) {
        self.0.lock().drain(..).for_each(|task| task.unpark());
    }
}

per_cpu! {
    /// With their deadlines, the latest first.
    static SLEEPERS: IrqLock<Vec<(u64, Arc<Task>)>> = IrqLock::new(Vec::new());
}

pub fn sleep(duration: Duration) {
    let deadline = time::after(duration);
    while time::now() < deadline {
        let irq = IrqGuard::new();
        let mut sleepers = SLEEPERS.get(&irq).lock();
        let place = sleepers.partition_point(|&(other, _)| other > deadline);
        sleepers.insert(place, (deadline, current()));
        set_alarm(&sleepers, &irq);
        drop(sleepers);
        drop(irq);
        park();
    }
}

/// Wakes this hart's sleepers that are due at `now`.
pub fn wake_sleepers(now: u64, irq: &IrqGuard) {
    let mut sleepers = SLEEPERS.get(irq).lock();
    while let Some((_, task)) = sleepers.pop_if(|(deadline, _)| *deadline <= now) {
        task.unpark();
    }
    set_alarm(&sleepers, irq);
}

fn set_alarm(sleepers: &[(u64, Arc<Task>)], irq: &IrqGuard) {
    let first = sleepers
        .last()
        .map_or(time::NEVER, |(deadline, _)| *deadline);
    time::set(Alarm::Sleeper, first, irq);
}

/// Waits for something that cannot wake a task, such as an SSE handler. Returns whether it came.
pub fn poll(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = time::after(patience);
    while !done() {
        if time::now() >= deadline {
            return done();
        }
        sleep(Duration::from_micros(200));
    }
    true
}
