//! Tasks.

use alloc::boxed::Box;
use alloc::sync::Arc;
use core::arch::asm;
use core::mem::offset_of;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use super::{Leaving, WaitQueue, queue};
use crate::hart::Hart;
use crate::mm::Stack;
use crate::mm::paging::AddressSpace;
use crate::preempt::IrqGuard;
use crate::sync::SpinLock;
use crate::trap::Frame;
use crate::user::Process;

const STACK_BYTES: usize = 16 * 1024;

const AWAKE: u8 = 0;
/// Awake, and its next `park` returns at once.
const WOKEN: u8 = 1;
const PARKED: u8 = 2;

/// Where a task runs.
#[derive(Clone, Copy)]
pub enum Placement {
    /// On this hart or, while it is offline, on the next.
    On(Hart),
    /// One hart further each time that it is switched out.
    Roaming,
}

const ROAMING: usize = usize::MAX;

/// What a task's notifier is told, on the hart concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Switch {
    In,
    Out,
}

type Notifier = dyn Fn(Switch, &IrqGuard) + Send + Sync;

#[repr(C)]
pub struct Task {
    /// The record of the per-CPU operation under way, or zero.
    operation: AtomicU32,
    /// The per-CPU offset of the hart that runs it.
    pub(super) offset: AtomicUsize,
    /// Where `context_switch` left its registers.
    sp: AtomicUsize,
    stack_top: usize,
    /// Unused while [`crate::preempt::FOLDED`].
    pub need_resched: AtomicBool,

    pub(super) stack: Stack,
    state: AtomicU8,
    placement: AtomicUsize,
    body: SpinLock<Option<Box<dyn FnOnce() + Send>>>,
    ended: AtomicBool,
    joiners: WaitQueue,

    pub process: Option<Process>,
    /// Like Linux's preempt notifiers.
    pub notifier: Option<Box<Notifier>>,
}

impl Task {
    pub const OPERATION: usize = offset_of!(Self, operation);
    pub const OFFSET: usize = offset_of!(Self, offset);
    pub const SP: usize = offset_of!(Self, sp);
    pub const STACK_TOP: usize = offset_of!(Self, stack_top);

    pub fn new(body: impl FnOnce() + Send + 'static) -> Self {
        Self::boxed(Box::new(body))
    }

    fn boxed(body: Box<dyn FnOnce() + Send>) -> Self {
        let stack = Stack::new(STACK_BYTES);
        // The top is kept for the user's registers. Below it lies what `context_switch` will pop:
        // twelve saved registers, among them a null frame pointer, and the return address.
        let mut registers = [0; 14];
        registers[12] = super::task_start as *const () as usize;
        let sp = stack.top() - size_of::<Frame>() - size_of_val(&registers);
        // SAFETY: both lie in the new stack, which no one else knows.
        unsafe {
            (sp as *mut [usize; 14]).write(registers);
            (stack.top() as *mut Frame).sub(1).write(Frame::default());
        }
        Self {
            operation: AtomicU32::new(0),
            offset: AtomicUsize::new(0),
            sp: AtomicUsize::new(sp),
            stack_top: stack.top(),
            need_resched: AtomicBool::new(false),
            stack,
            state: AtomicU8::new(AWAKE),
            placement: AtomicUsize::new(ROAMING),
            body: SpinLock::new(Some(body)),
            ended: AtomicBool::new(false),
            joiners: WaitQueue::new(),
            process: None,
            notifier: None,
        }
    }

    pub fn start(self, placement: Placement) -> Arc<Self> {
        self.place(placement);
        let task = Arc::new(self);
        queue::enqueue(task.clone());
        task
    }

    pub fn start_on(self, hart: Hart) -> Arc<Self> {
        self.start(Placement::On(hart))
    }

    /// Waits until the task has ended.
    pub fn join(&self) {
        self.joiners.wait_until(|| self.ended.load(Acquire));
    }

    /// Takes effect when the task is next switched out or woken. Returns the old placement.
    pub fn place(&self, placement: Placement) -> Placement {
        let new = match placement {
            Placement::On(hart) => hart.id(),
            Placement::Roaming => ROAMING,
        };
        Hart::new(self.placement.swap(new, Relaxed)).map_or(Placement::Roaming, Placement::On)
    }

    /// The online hart whose queue the task should join now.
    pub(super) fn destination(&self) -> Hart {
        match self.placement.load(Relaxed) {
            ROAMING => Hart::this().next(),
            id => Hart::online_from(id),
        }
    }

    /// Ends the task's current `park`, or else its next.
    pub fn unpark(self: &Arc<Self>) {
        if self.state.swap(WOKEN, AcqRel) == PARKED {
            queue::enqueue(self.clone());
        }
    }

    /// Consumes a wake-up, if there was one.
    pub(super) fn take_wake_up(&self) -> bool {
        self.state.swap(AWAKE, AcqRel) == WOKEN
    }

    /// Called once the task is off its stack. Fails if a wake-up came first.
    pub(super) fn try_park(&self) -> bool {
        let parked = self.state.compare_exchange(AWAKE, PARKED, AcqRel, Acquire);
        parked.is_ok()
    }

    pub fn offset(&self) -> usize {
        self.offset.load(Relaxed)
    }

    pub fn space(&self) -> Option<&AddressSpace> {
        Some(&self.process.as_ref()?.space)
    }

    /// Where trap entry puts the registers of user mode.
    pub fn user_frame(&self) -> *mut Frame {
        (self.stack_top - size_of::<Frame>()) as *mut Frame
    }
}

/// Lends out the running task. In an SSE handler, that is the one it interrupted.
#[inline(always)]
pub fn with_current<T>(code: impl FnOnce(&Task) -> T) -> T {
    // SAFETY: `CURRENT` holds a reference to the task for as long as it runs.
    code(unsafe { &*current_pointer() })
}

pub fn current() -> Arc<Task> {
    // SAFETY: every running task lives in an `Arc`.
    unsafe {
        Arc::increment_strong_count(current_pointer());
        Arc::from_raw(current_pointer())
    }
}

#[inline(always)]
pub(super) fn current_pointer() -> *const Task {
    let task: usize;
    // SAFETY: it reads a register, which holds the same value whenever this task runs.
    unsafe { asm!("mv {}, tp", out(reg) task, options(nostack, nomem, pure)) };
    task as *const Task
}

pub(super) fn run_body() -> ! {
    let body = with_current(|task| task.body.lock().take());
    body.expect("a task starts once")();
    exit()
}

/// Ends the current task. What lies on its stack is not dropped.
pub fn exit() -> ! {
    with_current(|task| {
        task.ended.store(true, Release);
        task.joiners.wake_all();
    });
    super::switch(Leaving::Exit, &IrqGuard::new());
    unreachable!("an ended task was resumed");
}
