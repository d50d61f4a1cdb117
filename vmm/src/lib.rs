//! The Hartbreak VMM.

pub mod boot;
pub mod devices;
pub mod layout;
pub mod output;
pub mod sync;
