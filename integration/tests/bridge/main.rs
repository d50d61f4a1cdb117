//! The bridge. The SSE and guest suites run through it too.

#![cfg(target_arch = "riscv64")]

mod calls;
mod events;
mod install;
mod suites;
