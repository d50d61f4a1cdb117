//! RISC-V SBI Supervisor Software Events (SSE) and PMU, as a model that a VMM or firmware can embed.
//!
//! [`abi`] holds the numbers that a guest shares with the implementation, and needs no allocator.
//! With the `model` feature, [`sse::Sse`] is the event state machine of a whole machine and
//! [`pmu::Pmu`] the counters of one hart. They reach the machine through the traits of [`platform`].
//!
//! Every event takes one road, whatever raised it: it is marked pending, its hart is
//! [kicked](sse::Host::kick), and that hart's own thread calls [`sse::Sse::deliver`] before it goes
//! back to the guest.
//!
//! # Embedding it
//!
//! The `embed` example, in full:
//!
#![cfg_attr(feature = "model", doc = concat!("```\n", include_str!("../examples/embed.rs"), "```"))]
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

/// Saved state that cannot be taken up, for the reason given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unsound(pub &'static str);

impl Unsound {
    #[cfg(feature = "model")]
    fn unless(sound: bool, why: &'static str) -> Result<(), Self> {
        if sound { Ok(()) } else { Err(Self(why)) }
    }
}

impl core::fmt::Display for Unsound {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.pad(self.0)
    }
}

impl core::error::Error for Unsound {}
