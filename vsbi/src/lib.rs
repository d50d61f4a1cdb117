//! RISC-V SBI Supervisor Software Events (SSE) and PMU, as a model that a VMM or firmware can embed.

#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod abi;
