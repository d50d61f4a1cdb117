//! A round-robin scheduler with a queue for each hart.
//!
//! A task that leaves a hart is handed on by the task that follows it there, once it is off its
//! stack. So no hart ever sees a task that is still running elsewhere, and no wake-up has to wait.

mod pipe;
mod queue;
mod task;
mod wait;

use alloc::sync::Arc;
use core::arch::naked_asm;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};
use core::time::Duration;

use spin::Once;

use crate::hart::Hart;
use crate::mm::paging;
use crate::percpu::{self, per_cpu};
use crate::preempt::{self, IRQ_OFF, IrqGuard};
use crate::time::{self, Alarm};
use crate::trap::assembly;
pub use pipe::Pipe;
pub use queue::{close_queue, kicked, open_queue, queue_is_open};
pub use task::{Placement, Switch, Task, current, exit, with_current};
pub use wait::{WaitQueue, poll, sleep, wake_sleepers};

assembly!(
    "switch.S",
    current = sym CURRENT,
    TASK_SP = const Task::SP,
    TASK_OFFSET = const Task::OFFSET,
);

per_cpu! {
    /// The running task, for entry code that cannot trust `tp`. It owns one reference.
    pub static CURRENT: AtomicUsize = AtomicUsize::new(0);
    static IDLE: Once<Arc<Task>> = Once::new();
    /// How many tasks this hart has passed on to another while they were runnable.
    pub static MIGRATIONS: AtomicU64 = AtomicU64::new(0);
}

/// The time slice in ticks.
static SLICE: AtomicU64 = AtomicU64::new(0);
pub const USUAL_SLICE: Duration = Duration::from_millis(4);

pub fn set_slice(slice: Duration) {
    SLICE.store(time::ticks(slice), Relaxed);
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
enum Leaving {
    Yield,
    Park,
    Exit,
}

/// Passed from one side of a switch to the other, in `a0` and `a1`.
#[repr(C)]
struct Departure {
    task: *const (),
    reason: Leaving,
}

unsafe extern "C" {
    fn context_switch(departure: Departure, next: *const ()) -> Departure;
}

pub fn create_idle_task(hart: Hart) {
    // The hart boots straight onto this task's stack, so the body is never run.
    let idle = IDLE.on(hart).call_once(|| Arc::new(Task::new(|| ())));
    idle.offset.store(percpu::offset(hart), Relaxed);
    CURRENT
        .on(hart)
        .store(Arc::into_raw(idle.clone()) as usize, Relaxed);
    set_slice(USUAL_SLICE);
}

pub fn idle_task(hart: Hart) -> &'static Arc<Task> {
    IDLE.on(hart).get().expect("the hart is prepared")
}

fn this_idle_task(irq: &IrqGuard) -> &Arc<Task> {
    IDLE.get(irq).get().expect("the hart is prepared")
}

fn is_idle(task: &Task, irq: &IrqGuard) -> bool {
    core::ptr::eq(task, &**this_idle_task(irq))
}

/// Gives the hart to the next task. Returns when the caller runs again, perhaps on another hart.
fn switch(reason: Leaving, irq: &IrqGuard) {
    assert!(
        preempt::depths() == IRQ_OFF,
        "blocked in a handler or under a guard (preempt count {:#x})",
        preempt::depths() - IRQ_OFF
    );
    preempt::set_need_resched(false);
    with_current(|this| {
        let may_stay = || is_idle(this, irq) || this.destination() == Hart::this();
        let next = match queue::pop(irq) {
            Some(next) => next,
            None if reason == Leaving::Yield && may_stay() => return start_slice(this, irq),
            None => this_idle_task(irq).clone(),
        };
        this.stack.check();
        if let Some(notify) = &this.notifier {
            notify(Switch::Out, irq);
        }
        paging::switch_to(next.space());
        let task = task::current_pointer().cast();
        // SAFETY: `next` came off a queue or is this hart's idle task, so it runs nowhere. Its
        // reference passes to `CURRENT`, and ours from there to `arrive`.
        let before =
            unsafe { context_switch(Departure { task, reason }, Arc::into_raw(next).cast()) };
        arrive(before, irq);
    });
}

/// The far side of a switch.
fn arrive(departure: Departure, irq: &IrqGuard) {
    // SAFETY: it is the reference that `CURRENT` held until the switch.
    let before = unsafe { Arc::from_raw(departure.task.cast::<Task>()) };
    match departure.reason {
        _ if is_idle(&before, irq) => {}
        Leaving::Exit => {}
        Leaving::Park if before.try_park() => {}
        Leaving::Park => queue::enqueue(before),
        Leaving::Yield => {
            if queue::requeue(before, irq) != Hart::this() {
                MIGRATIONS.pinned(irq).add(1);
            } else if with_current(|this| is_idle(this, irq)) {
                // Its destination went offline after it had chosen to leave.
                preempt::set_need_resched(true);
            }
        }
    }
    with_current(|this| {
        if let Some(notify) = &this.notifier {
            notify(Switch::In, irq);
        }
        start_slice(this, irq);
    });
}

fn start_slice(task: &Task, irq: &IrqGuard) {
    let end = match is_idle(task, irq) {
        true => time::NEVER,
        false => time::now() + SLICE.load(Relaxed),
    };
    time::set(Alarm::Slice, end, irq);
}

/// The task is preempted as soon as it allows. Until then the alarm keeps ringing, as a heartbeat.
pub fn end_slice(irq: &IrqGuard) {
    preempt::set_need_resched(true);
    with_current(|this| start_slice(this, irq));
}

/// Where a new task's first switch returns to. The null return address ends its call chain.
#[unsafe(naked)]
unsafe extern "C" fn task_start() -> ! {
    extern "C" fn task_main(departure: Departure) -> ! {
        // SAFETY: the task is new.
        let irq = unsafe { IrqGuard::inherited() };
        arrive(departure, &irq);
        drop(irq);
        task::run_body()
    }
    naked_asm!("li ra, 0", "tail {}", sym task_main)
}

/// Called when a guard's end finds the count at zero.
#[cold]
#[inline(never)]
pub fn preempt() {
    reschedule(&IrqGuard::new());
}

/// Switches until nothing more is asked of this hart. The guard must be the only one.
pub fn reschedule(irq: &IrqGuard) {
    while preempt::need_resched() {
        switch(Leaving::Yield, irq);
    }
}

pub fn yield_now() {
    switch(Leaving::Yield, &IrqGuard::new());
}

/// Blocks until [`Task::unpark`], or not at all if that came first. Callers check their condition again.
pub fn park() {
    if !with_current(Task::take_wake_up) {
        switch(Leaving::Park, &IrqGuard::new());
        with_current(Task::take_wake_up);
    }
}

/// Runs `code` on each of these harts, and comes back. They must stay online meanwhile.
pub fn visit(harts: impl Iterator<Item = Hart>, code: &mut dyn FnMut()) {
    let move_to = |placement| {
        let before = with_current(|this| this.place(placement));
        if matches!(placement, Placement::On(hart) if hart != Hart::this()) {
            yield_now();
        }
        before
    };
    let mut home = None;
    for hart in harts {
        let before = move_to(Placement::On(hart));
        home.get_or_insert(before);
        code();
    }
    home.map(move_to);
}

pub fn run_on<T>(hart: Hart, code: impl FnOnce() -> T) -> T {
    let (mut code, mut result) = (Some(code), None);
    visit(core::iter::once(hart), &mut || {
        result = code.take().map(|code| code())
    });
    result.expect("one hart was visited")
}
