//! SSE and the PMU, as guests that know only the SBI see them.

#![cfg(target_arch = "riscv64")]

mod conformance;
mod injection;
mod oracle;
mod registers;
mod sampling;
mod trace;

use integration::{Outcome, Vm, files};

/// The values of the guests' `transport=` that the hosts serve. Tests of SSE calls run by each.
const TRANSPORTS: &[&str] = &["alias"];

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
    TRANSPORTS.iter().map(by).collect()
}
