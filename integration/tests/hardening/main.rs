//! The VMM as a security boundary: its sandbox, its limits and its endurance.

#![cfg(target_arch = "riscv64")]

mod limits;
mod sandbox;
mod soak;
mod stalls;

use integration::{Vm, files};

/// A VM whose guest does as `act` says, and can be saved.
fn hostile(act: &str, harts: usize) -> Vm {
    let options = format!("--disable-ext kvm-pmu --cpus {harts} --cmdline act={act} --kernel");
    let kernel = files::guest("hostile");
    let mut vm = Vm::start(&Vec::from_iter(options.split(' ').chain([&*kernel])));
    vm.wait_for("ready");
    vm
}

/// Lets a running VM have a minute of CPU time, and `more` bytes of address space than it has now.
/// Past either, it is killed.
fn cap(vm: &Vm, more: u64) {
    let sizes = std::fs::read_to_string(format!("/proc/{}/statm", vm.id())).unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let mut prlimit = std::process::Command::new("prlimit");
    prlimit.args([
        format!("--pid={}", vm.id()),
        format!("--as={}", pages * 4096 + more),
        "--cpu=60".into(),
    ]);
    integration::Process::run(&mut prlimit).success();
}
