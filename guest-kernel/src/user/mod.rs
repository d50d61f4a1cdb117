//! User-mode tasks and their system calls.

pub mod programs;

use alloc::sync::Arc;
use alloc::vec::Vec;
use core::arch::asm;

use spin::Once;

use crate::mm::PAGE;
use crate::mm::paging::{AddressSpace, USER_STACK};
use crate::sched::{self, Pipe, Placement, Task};
use crate::trap::frame::{A0, A7, SP};
use crate::trap::{self, Frame};
use crate::{csr, preempt};

/// `exit(status)`
const EXIT: usize = 0;
/// `read(pipe, buffer, length)` and `write` likewise. They return a count, or [`BAD_CALL`].
const READ: usize = 1;
const WRITE: usize = 2;
const BAD_CALL: usize = usize::MAX;

const ECALL: usize = 8;
const LOAD_PAGE_FAULT: usize = 13;
const STORE_PAGE_FAULT: usize = 15;

/// A function in the `.user` section, which takes one argument.
pub type Program = unsafe extern "C" fn(usize) -> !;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Exited(usize),
    /// By an exception with this cause.
    Killed(usize),
}

/// What a task has if it runs in user mode.
pub struct Process {
    pub space: AddressSpace,
    pipes: Vec<Arc<Pipe>>,
    ending: Once<Ending>,
}

pub struct Child(Arc<Task>);

impl Child {
    /// Starts a program. It names the pipes by their index.
    pub fn spawn(program: Program, argument: usize, pipes: &[Arc<Pipe>], at: Placement) -> Self {
        let mut task = Task::new(move || enter(program, argument));
        task.process = Some(Process {
            space: AddressSpace::new(),
            pipes: pipes.to_vec(),
            ending: Once::new(),
        });
        Self(task.start(at))
    }

    pub fn wait(&self) -> Ending {
        self.0.join();
        *process(&self.0).ending.get().expect("it has ended")
    }
}

fn process(task: &Task) -> &Process {
    task.process.as_ref().expect("a user task")
}

fn enter(program: Program, argument: usize) {
    preempt::irq_mask();
    let mut frame = Frame {
        pc: program as usize,
        sstatus: csr::read!("sstatus") & !csr::SSTATUS_SPP,
        ..Frame::default()
    };
    (frame.x[SP], frame.x[A0]) = (USER_STACK.end, argument);
    let place = sched::with_current(Task::user_frame);
    // SAFETY: the place is kept free for this frame. The stack below it holds nothing that is still
    // needed, and the next trap starts it afresh.
    unsafe {
        place.write(frame);
        asm!("mv sp, {}", "tail {}", in(reg) place, sym trap::trap_return, options(noreturn));
    }
}

/// Handles an exception from user mode, with interrupts on.
pub fn exception(frame: &mut Frame, cause: usize, address: usize) {
    // SAFETY: the frame is saved and the trap's CSRs are read. A user task holds no guard.
    unsafe { preempt::irq_unmask() };
    sched::with_current(|task| {
        let process = process(task);
        let ending = match cause {
            ECALL if frame.x[A7] == EXIT => Ending::Exited(frame.x[A0]),
            ECALL => {
                frame.x[A0] = transfer(process, frame).unwrap_or(BAD_CALL);
                frame.pc += 4;
                return;
            }
            LOAD_PAGE_FAULT | STORE_PAGE_FAULT if process.space.page_in(address).is_some() => {
                return;
            }
            _ => Ending::Killed(cause),
        };
        process.ending.call_once(|| ending);
        sched::exit();
    });
    preempt::irq_mask();
}

/// Reads or writes a pipe, up to the end of the buffer's first page.
fn transfer(process: &Process, frame: &Frame) -> Option<usize> {
    let (pipe, address) = (process.pipes.get(frame.x[A0])?, frame.x[A0 + 1]);
    let length = frame.x[A0 + 2].min(PAGE - address % PAGE);
    let start = process.space.page_in(address)?;
    // SAFETY: it lies in one page of this task's stack, which the task cannot touch meanwhile.
    let buffer = unsafe { core::slice::from_raw_parts_mut(start as *mut u8, length) };
    match frame.x[A7] {
        READ => Some(pipe.read(buffer)),
        WRITE => Some(pipe.write(buffer)),
        _ => None,
    }
}
