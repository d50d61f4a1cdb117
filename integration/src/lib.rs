//! What the end-to-end tests and benchmarks share. They drive the real binary from outside.
//!
//! `cargo xtask test` and `cargo xtask bench` build them for RISC-V and run each function in a
//! process of its own, where its module path says: see `docs/contributing.md`. Every helper here
//! panics on failure, with the evidence, and every wait has a deadline.

mod direct;
pub mod files;
pub mod linux;
pub mod outside;
pub mod place;
mod process;
mod qmp;
pub mod report;
pub mod threads;
mod vm;

pub use serde_json::{Value, json};
pub use tempfile::TempDir;

pub use self::direct::{Direct, terminal};
pub use self::place::not_run;
pub use self::process::{Outcome, Process, assert_in_order, eventually, patience};
pub use self::qmp::{Qmp, QmpError};
pub use self::vm::{Vm, hartbreak, run, temp_dir};
