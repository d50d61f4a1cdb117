//! Sampling: a cycle counter, a sampler with two routes, and the profiler on top.

mod counter;
mod pace;
mod profiler;
mod report;
mod ring;
mod sampler;

pub use counter::pmu_extension;
pub use profiler::{Buffers, Profiler};
pub use report::{Percent, Report};
pub use sampler::{Plan, Route, Sampler, hart_arrives, hart_leaves, timer_sample};
