//! Real Linux guests, and the devices and the lifecycle that they rely on.

#![cfg(target_arch = "riscv64")]

mod console;
mod debian;
mod disks;
mod lifecycle;
mod loading;
mod machine;
mod resets;

use integration::{Vm, files};

/// Starts the small guest that obeys keys, which is far cheaper than Linux.
#[track_caller]
fn keyed(args: &[&str]) -> Vm {
    let mut vm = Vm::start(&[&["--kernel", &files::guest("devices")], args].concat());
    vm.wait_for("ready");
    vm
}

/// Lines of text that differ from one another.
fn numbered_lines(count: usize) -> String {
    (0..count).map(|line| format!("{line:050}\n")).collect()
}
