//! What a test can learn about where it runs.

use std::env;
use std::process;

use crate::files::setting;

/// `server`, `plain`, `rich`, or `native` on a real RISC-V machine.
pub fn profile() -> String {
    setting("HARTBREAK_PROFILE")
}

/// Whether a nanosecond is an instruction.
pub fn counted() -> bool {
    env::var("HARTBREAK_COUNTED").is_ok_and(|counted| counted == "1")
}

/// Whether the host came with the bridge in.
pub fn bridged() -> bool {
    env::var("HARTBREAK_BRIDGED").is_ok_and(|bridged| bridged == "1")
}

/// Whether `--long` was given, for tests that have a quick and a thorough size.
pub fn long() -> bool {
    env::var_os("HARTBREAK_LONG").is_some()
}

/// Ends the test, which the suite then lists as not run, for `reason`. No destructor runs.
pub fn not_run(reason: &str) -> ! {
    println!("\n{reason}");
    // The status that automake's test drivers take for a skip.
    process::exit(77)
}

/// The values of the test guests' `transport=` that this host serves.
pub fn transports() -> &'static [&'static str] {
    if bridged() {
        &["alias", "standard"]
    } else {
        &["alias"]
    }
}
