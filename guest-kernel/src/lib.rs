//! Hartbreak's built-in guest: a small preemptible SMP kernel that takes Supervisor Software Events.
//!
//! Four rules hold everywhere.
//!
//! 1. `gp` points to the hart's per-CPU block and stays with the hart. `tp` points to the current
//!    task and goes wherever the task goes.
//! 2. A task may resume on another hart after any instruction, unless it holds a guard from
//!    [`preempt`]. Per-CPU operations take no guard; trap return repairs them ([`percpu`]).
//! 3. An SSE handler may run after any instruction, guard or not. So it takes no lock, allocates
//!    nothing and trusts no register ([`sse`]).
//! 4. The kernel's virtual addresses equal its physical ones, so any buffer can go to the SBI.
//!
//! Read `trap/entry.S`, `percpu/ops.rs` and `sse/entry.S` first: they are three sides of one protocol.

#![no_std]
#![cfg(target_os = "none")]
#![allow(
    clippy::cast_possible_truncation,
    reason = "on RV64 `usize` is 64 bits wide, and narrow operations truncate on purpose"
)]

extern crate alloc;

mod boot;
mod console;
mod csr;
mod debug;
mod hart;
mod mm;
mod percpu;
mod perf;
mod power;
mod preempt;
mod ras;
mod sbi;
mod sched;
mod sse;
mod sync;
mod time;
mod trap;
mod user;
mod workloads;
