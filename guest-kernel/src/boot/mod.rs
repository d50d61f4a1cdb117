//! From the first instruction to the first task.

mod machine;
mod restart;

use alloc::sync::Arc;

use fdt::Fdt;

use crate::hart::{self, Hart};
use crate::sched::{self, Task};
use crate::trap::assembly;
use crate::{mm, percpu, trap, workloads};
pub use machine::{Machine, machine};
pub use restart::{has_restarted, restart};

assembly!(
    "start.S",
    boot = sym boot,
    hart_main = sym hart::main,
    TASK_STACK_TOP = const Task::STACK_TOP,
    TASK_OFFSET = const Task::OFFSET,
);

/// Sets up what all harts share, and returns the idle task as which the boot hart goes on.
extern "C" fn boot(hart_id: usize, device_tree: *const u8) -> *const Task {
    trap::install();
    mm::heap::bootstrap();
    // SAFETY: the boot protocol puts a device tree there, and the heap will leave it out.
    let tree = unsafe { Fdt::from_ptr(device_tree) }.expect("a device tree in a1");
    machine::describe(&tree, device_tree as usize);
    mm::heap::allow_growth();
    mm::paging::map_kernel();

    percpu::create_blocks();
    Hart::all().for_each(Hart::prepare);
    let this = Hart::new(hart_id).expect("the boot hart in the device tree");
    sched::open_queue(this);
    Task::new(workloads::main).start_on(this);
    Arc::as_ptr(sched::idle_task(this))
}
