//! What happens in a VM, and who hears of it: the main thread, waiting jobs and the trace.

mod names;
mod observers;
mod queue;
mod trace;

pub use self::names::{EventName, MERGED, describe, on_hart};
pub use self::observers::{Observers, Stopwatch, Watch};
pub use self::queue::{DebugEvent, EventQueue, VmEvent};
pub use self::trace::Trace;
