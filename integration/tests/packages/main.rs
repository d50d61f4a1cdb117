//! Each way to install Hartbreak, away from the checkout, and then its main job.
#![cfg(target_arch = "riscv64")]

mod cargo;
mod dist;

use std::process::Command;

use integration::{Process, files};

/// Runs `job.sh` with `command`, which must end in a shell that finds `hartbreak`.
fn do_the_main_job(command: &mut Command) -> String {
    command.arg(files::source("integration/tests/packages/job.sh"));
    let output = Process::run(command).success().stdout;
    for proof in [" passed, 0 failed", "event local-software on hart 1"] {
        assert!(output.contains(proof), "{output}");
    }
    output
}
