//! From `sse_entry` to a client's handler.

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::mem::offset_of;

use vsbi::abi::SbiResult;
use vsbi::abi::sse::{Attribute, EventId, Function};

use super::calls;
use crate::hart::Hart;
use crate::mm::Stack;
use crate::trap::frame::{A6, A7};
use crate::trap::{Frame, assembly};
use crate::{percpu, preempt, sched};

assembly!(
    "entry.S",
    dispatch = sym dispatch,
    current = sym sched::CURRENT,
    extension = sym calls::EXTENSION,
    SLOT_BLOCK = const offset_of!(Slot, block),
    COMPLETE = const Function::Complete as u64,
);

unsafe extern "C" {
    fn sse_entry();
}

const STACK_BYTES: usize = 8 * 1024;

pub type Handler = dyn Fn(&mut Interrupted) + Send + Sync;

/// What one event needs on one hart.
#[repr(C, align(16))]
struct Slot {
    block: usize,
    event: EventId,
    handler: *const Handler,
    stack: *const Stack,
}

/// Everything that a registration refers to. A global event has a slot on every hart too, as the
/// SBI may choose any of them.
pub struct Entry {
    event: EventId,
    /// The address of each hart's slot, by hart ID.
    table: Vec<usize>,
    _stacks: Vec<Stack>,
    _handler: Box<Handler>,
}

impl Entry {
    pub fn new(event: EventId, handler: Box<Handler>) -> Self {
        let stacks: Vec<_> = Hart::all().map(|_| Stack::new(STACK_BYTES)).collect();
        let mut table = vec![0; Hart::id_limit()];
        for (hart, stack) in Hart::all().zip(&stacks) {
            let address = stack.top() - size_of::<Slot>();
            let slot = Slot {
                block: percpu::block(hart),
                event,
                handler: &*handler,
                stack,
            };
            // SAFETY: the top of the new stack is free and aligned.
            unsafe { (address as *mut Slot).write(slot) };
            table[hart.id()] = address;
        }
        Self {
            event,
            table,
            _stacks: stacks,
            _handler: handler,
        }
    }

    /// # Safety
    /// `self` must live until the event is unregistered.
    pub unsafe fn register(&self) -> SbiResult<()> {
        // SAFETY: this is the table that `sse_entry` expects, and the caller keeps it alive.
        unsafe { calls::register(self.event, sse_entry, self.table.as_ptr()) }
    }
}

/// The code that an event interrupted.
pub struct Interrupted<'a> {
    event: EventId,
    frame: &'a Frame,
}

impl Interrupted<'_> {
    /// Its registers, except that `a6` and `a7` are the entry code's. This costs nothing.
    pub fn frame(&self) -> &Frame {
        self.frame
    }

    /// All of its registers. The SBI holds `a6` and `a7`, so this costs a call.
    pub fn registers(&self) -> SbiResult<Frame> {
        let mut frame = self.frame.clone();
        frame.x[0] = 0;
        [frame.x[A6], frame.x[A7]] = calls::read(self.event, Attribute::InterruptedA6)?;
        Ok(frame)
    }

    /// Changes the `a6` and `a7` that it resumes with.
    ///
    /// # Safety
    /// The interrupted code must be ready for that.
    pub unsafe fn set_a6_a7(&mut self, values: [usize; 2]) -> SbiResult<()> {
        calls::write(self.event, Attribute::InterruptedA6, values)
    }
}

#[unsafe(export_name = "sse_dispatch")]
extern "C" fn dispatch(frame: &Frame, slot: &Slot) {
    // SAFETY: the slot's `Entry` owns both, and lives while the event is registered.
    let (handler, stack) = unsafe { (&*slot.handler, &*slot.stack) };
    let event = slot.event;
    preempt::within(preempt::NMI, || {
        handler(&mut Interrupted { event, frame });
        stack.check();
    });
}
