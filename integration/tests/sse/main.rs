//! SSE and the PMU, as guests that know only the SBI see them.

#![cfg(target_arch = "riscv64")]

mod oracle;
mod registers;
mod sampling;
mod with_and_without_bridge {
    mod conformance;
    mod injection;
    mod trace;
}

use integration::place::transports;
use integration::{Outcome, Vm, files};

fn start_guest(name: &str, harts: u32, transport: &str, options: &str) -> Vm {
    let (kernel, harts) = (files::guest(name), harts.to_string());
    let cmdline = format!("transport={transport} {options}");
    Vm::start(&["--kernel", &kernel, "--cpus", &harts, "--cmdline", &cmdline])
}

/// Runs a test guest by each transport. It has to power off without a failure.
fn run_guest(name: &str, harts: u32, options: &str) -> Vec<Outcome> {
    let by = |transport: &&str| {
        start_guest(name, harts, transport, options)
            .wait()
            .success()
    };
    transports().iter().map(by).collect()
}
