//! The runtime that the test guests share. It knows the SBI's numbers and nothing of the VMM, so
//! every guest also runs on firmware. Paging stays off: an address is a physical address.
//!
//! A guest names its `fn main()` with [`main!`]. That runs on hart 0; returning powers off, and a
//! panic on any hart powers off with a failure.
//!
//! The command line holds `name=value` words. `transport=` and `pmu=` take `alias` or `standard`
//! and force the extension ID of SSE and of the PMU; otherwise the alias is used if it is offered.

#![no_std]
#![cfg(target_os = "none")]

pub mod boot;
pub mod console;
pub mod csr;
pub mod hart;
pub mod pmu;
pub mod sbi;
pub mod sse;
pub mod time;
