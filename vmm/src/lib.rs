//! The Hartbreak VMM.
//!
//! [`vm`] runs a guest on KVM, and exists only on RISC-V. All else builds and is tested anywhere.

pub mod boot;
pub mod cli;
pub mod devices;
pub mod doorbell;
pub mod dump;
pub mod endpoint;
pub mod file_lock;
pub mod heap;
pub mod instruction;
pub mod layout;
pub mod log;
pub mod options;
pub mod output;
pub mod output_file;
pub mod paging;
pub mod progress;
pub mod qmp;
pub mod ras;
pub mod snapshot;
pub mod symbols;
pub mod sync;
pub mod units;
pub mod unwind;
#[cfg_attr(not(target_arch = "riscv64"), path = "vm/foreign.rs")]
pub mod vm;
