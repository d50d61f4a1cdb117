//! What KVM gets wrong or leaves out, and Hartbreak has to make up for.

#![cfg(target_arch = "riscv64")]

mod check;
mod csr_writes;
mod firmware;
mod icache;
mod imsic;
mod linux;
mod pmu;
mod timer;

use std::fs;
use std::process::Command;

use integration::{Outcome, Process, Vm, files, temp_dir};

/// Requests of `ioctl`, as [`traced`] shows them.
const KVM_CREATE_VM: &str = ", 0xae01,";
const KVM_RUN: &str = ", 0xae80,";
const KVM_SET_ONE_REG: &str = ", 0x4010aeac,";

/// The guest that relies on its firmware.
fn firmware_guest(act: &str, args: &[&str]) -> Vm {
    let (kernel, cmdline) = (files::guest("firmware"), format!("act={act}"));
    Vm::start(&[&["--kernel", &kernel, "--cmdline", &cmdline], args].concat())
}

fn hart_thread(vm: &mut Vm, hart: usize) -> u64 {
    let harts = vm.qmp().call("query-cpus-fast", integration::json!({}));
    harts[hart]["thread-id"].as_u64().unwrap()
}

/// A field of a thread's `status` in `/proc`.
fn thread_status(thread: u64, field: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{thread}/task/{thread}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    value.unwrap().trim_start_matches([':', '\t']).into()
}

/// Runs `hartbreak run ARGS` under strace, and returns how it ended and the calls that it made.
fn traced(options: &[&str], args: &[&str]) -> (Outcome, String) {
    let dir = temp_dir();
    let log = dir.path().join("calls");
    let mut strace = Command::new("strace");
    strace.args(["-X", "raw", "-o"]).arg(&log).args(options);
    let outcome = Process::run(strace.args([&files::hartbreak(), "run"]).args(args));
    (outcome, fs::read_to_string(log).unwrap())
}
