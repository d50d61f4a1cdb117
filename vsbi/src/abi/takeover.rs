//! Hartbreak's own extension, with which a crash kernel takes SSE over from the kernel that died.
//!
//! It is offered wherever SSE is, and answers the base extension's probe with 1.

/// "HBT" in the experimental range.
pub const EID: u64 = 0x0848_4254;

/// The one function, which takes no arguments. It unregisters every event on every hart, masks
/// every hart, and returns the number of handlers that were in progress.
pub const TAKE_OVER: u64 = 0;
