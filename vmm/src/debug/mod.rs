//! Breakpoints and stepping, which gdb, exact injection and sweeps all build on.
//!
//! KVM has neither hardware breakpoints nor a single step on RISC-V. All it can do is turn every
//! `ebreak` into an exit. So a breakpoint is a `c.ebreak` patched into guest memory
//! (`breakpoints.rs`), and a step is a run to a breakpoint on each instruction that may come next.
//! One `Session` at a time drives that from the main thread, through the hooks in `vcpu.rs`.

mod breakpoints;
pub mod exact;
pub mod gdb;
pub mod schema;
mod session;
pub mod sweep;
mod vcpu;
