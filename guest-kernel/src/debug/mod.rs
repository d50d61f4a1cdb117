//! Finding out where a hart is: call chains, function names, backtraces and the watchdog.

mod backtrace;
mod names;
mod unwind;
mod watchdog;

pub use backtrace::{Backtracer, print_backtrace, print_chain};
pub use names::{Symbol, function_at};
pub use unwind::CallChain;
pub use watchdog::Watchdog;
