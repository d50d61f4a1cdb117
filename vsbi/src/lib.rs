//! RISC-V SBI Supervisor Software Events (SSE) and PMU, as a model that a VMM or firmware can embed.
//!
//! [`abi`] holds the numbers that a guest shares with the implementation, and needs no allocator.
//! With the `model` feature, [`sse::Sse`] is the event state machine of a whole machine and
//! [`pmu::Pmu`] the counters of one hart. They reach the machine through the traits of [`platform`].
//!
//! Every event takes one road, whatever raised it: it is marked pending, its hart is
//! [kicked](sse::Host::kick), and that hart's own thread calls [`sse::Sse::deliver`] before it goes
//! back to the guest.

#![no_std]
#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "model")]
extern crate alloc;

pub mod abi;
#[cfg(feature = "model")]
pub mod platform;
#[cfg(feature = "model")]
pub mod pmu;
#[cfg(feature = "model")]
pub mod sse;
