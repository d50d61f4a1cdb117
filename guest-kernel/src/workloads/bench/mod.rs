//! Benchmarks. Each prints lines of `name=value` words, which `cargo xtask bench` turns into tables.

pub mod percpu;
pub mod pipes;
pub mod sampling;
