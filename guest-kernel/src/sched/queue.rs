//! Each hart's queue of runnable tasks. A hart is online while its queue is open.

use alloc::collections::VecDeque;
use alloc::sync::Arc;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::Task;
use crate::hart::Hart;
use crate::percpu::per_cpu;
use crate::preempt::{self, IrqGuard};
use crate::sync::IrqLock;
use crate::{csr, sbi};

per_cpu! {
    static QUEUE: IrqLock<VecDeque<Arc<Task>>> = IrqLock::new(VecDeque::new());
    /// Cleared only under the queue's lock.
    static OPEN: AtomicBool = AtomicBool::new(false);
    /// An IPI is on its way, so another would add nothing.
    static KICKED: AtomicBool = AtomicBool::new(false);
}

pub fn queue_is_open(hart: Hart) -> bool {
    OPEN.on(hart).load(Acquire)
}

pub fn open_queue(hart: Hart) {
    KICKED.on(hart).store(false, Release);
    OPEN.on(hart).store(true, Release);
}

/// Sends this hart's tasks to others, the caller last.
pub fn close_queue() {
    let irq = IrqGuard::new();
    let mut queue = QUEUE.get(&irq).lock();
    OPEN.get(&irq).store(false, Release);
    let tasks = core::mem::take(&mut *queue);
    drop(queue);
    tasks.into_iter().for_each(enqueue);
    preempt::set_need_resched(true);
}

/// Queues a task that has become runnable, and preempts what runs on its hart.
pub fn enqueue(task: Arc<Task>) {
    let irq = IrqGuard::new();
    if requeue(task, &irq) == Hart::this() {
        preempt::set_need_resched(true);
    }
}

/// Queues a task without disturbing this hart, and returns where.
pub fn requeue(task: Arc<Task>, _: &IrqGuard) -> Hart {
    let hart = loop {
        let hart = task.destination();
        let mut queue = QUEUE.on(hart).lock();
        if queue_is_open(hart) {
            queue.push_back(task);
            break hart;
        }
    };
    if hart != Hart::this() && !KICKED.on(hart).swap(true, AcqRel) {
        sbi::send_ipi(hart);
    }
    hart
}

pub fn pop(irq: &IrqGuard) -> Option<Arc<Task>> {
    QUEUE.get(irq).lock().pop_front()
}

/// Handles an IPI.
pub fn kicked() {
    // SAFETY: it acknowledges the interrupt. A kick after this raises a new one.
    unsafe { csr::change!("csrc", "sip", csr::SOFTWARE_INTERRUPT) };
    KICKED.on(Hart::this()).swap(false, AcqRel);
    preempt::set_need_resched(true);
}
