//! Hackbench's pattern: in each group, twenty user tasks write to each of twenty that read.

use alloc::vec::Vec;

use crate::console::println;
use crate::hart::Hart;
use crate::sched::{self, Pipe, Placement};
use crate::time;
use crate::user::programs::{self, GROUP, MESSAGE};
use crate::user::{Child, Ending};
use crate::workloads::{Options, Result, ensure};

/// A task's stack and page tables, with room to spare.
const BYTES_PER_TASK: u64 = 48 * 1024;

pub fn run(options: &Options) -> Result {
    let memory = crate::boot::machine().memory as u64;
    let most = memory / (2 * GROUP as u64 * BYTES_PER_TASK);
    let groups = options.number("groups", most)?.unwrap_or(10.min(most));
    let loops = options.number("loops", 1_000_000)?.unwrap_or(10) as usize;
    let bytes = loops * GROUP * MESSAGE;

    let (gate, mut children, mut hart) = (Pipe::new(), Vec::new(), Hart::this());
    let mut spawn = |program, argument, pipes: &[_]| {
        hart = hart.next();
        children.push(Child::spawn(program, argument, pipes, Placement::On(hart)));
    };
    for _ in 0..groups {
        let mut pipes: Vec<_> = (0..GROUP).map(|_| Pipe::new()).collect();
        pipes
            .chunks(1)
            .for_each(|pipe| spawn(programs::receiver, bytes, pipe));
        pipes.push(gate.clone());
        (0..GROUP).for_each(|_| spawn(programs::sender, loops, &pipes));
    }
    // Behind them in every queue, so they have all started when this returns.
    sched::visit(Hart::online(), &mut sched::yield_now);

    let start = time::now();
    gate.close();
    for child in &children {
        let ending = child.wait();
        ensure!(
            ending == Ending::Exited(bytes),
            "a task moved the wrong amount: {ending:?}"
        );
    }
    let nanos = time::since(start).as_nanos() as u64;
    let folded = crate::preempt::FOLDED;
    println!(
        "pipes groups={groups} folded={folded} messages={} ns={nanos}",
        groups as usize * GROUP * GROUP * loops
    );
    Ok(())
}
