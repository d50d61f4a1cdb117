//! gdb, exact injection and sweeps.
#![cfg(target_arch = "riscv64")]

mod built_in;
mod exact;
mod gdb;
mod rollback;
mod sweep;

use integration::*;
use object::{Object, ObjectSymbol};

/// The `windows` guest, in its loop unless it is `--paused`.
fn windows(arguments: &[&str]) -> Vm {
    let kernel = files::guest("windows");
    let common = [
        "--kernel",
        &kernel,
        "--memory",
        "32M",
        "--gdb",
        "gdb",
        "--disable-ext",
        "kvm-pmu",
    ];
    let mut vm = Vm::start(&[&common, arguments].concat());
    if !arguments.contains(&"--paused") {
        vm.wait_for("ready");
    }
    vm
}

/// Checks that `windows` runs on, and finds no patch in its code.
#[track_caller]
fn assert_unharmed(vm: &mut Vm) {
    vm.cli(&["inject", "local-low-ras", "--wait", "--timeout", "100s"])
        .success();
    assert_eq!(vm.wait_for("code "), "code intact");
    vm.wait_for("round");
}

fn symbol(elf: &str, name: &str) -> u64 {
    let bytes = std::fs::read(elf).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    file.symbol_by_name(name).expect(name).address()
}

/// The address of a name in the `windows` guest.
fn label(name: &str) -> u64 {
    symbol(&files::guest("windows"), name)
}
