//! Looking at a guest from outside: where its harts are, and what the addresses are called.

pub mod profile;
pub mod sampler;
pub mod schema;
pub mod symbols;
pub mod unwind;
