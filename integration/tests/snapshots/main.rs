//! Snapshots, dumps and crash takeover.
#![cfg(target_arch = "riscv64")]

mod backing;
mod block_devices;
mod clones;
mod dumps;
mod files;
mod linux;
mod state;
mod takeover;

use integration::{TempDir, Vm, temp_dir};

/// A place for one snapshot, which outlives the VMs that use it.
struct Slot(TempDir);

impl Slot {
    fn new() -> Self {
        Self(temp_dir())
    }

    fn beside(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn path(&self) -> String {
        self.beside("vm.snap")
    }

    /// Saves a VM, and ends it.
    #[track_caller]
    fn put(&self, vm: &mut Vm) {
        let path = self.path();
        vm.cli(&["snapshot", &path, "--force", "--then", "quit"])
            .success();
        vm.wait().success();
    }

    #[track_caller]
    fn restore(&self, args: &[&str]) -> Vm {
        Vm::start(&[&["--restore", &self.path()], args].concat())
    }

    /// Replaces a VM with one that goes on from it.
    #[track_caller]
    fn cycle(&self, vm: &mut Vm) {
        self.put(vm);
        *vm = self.restore(&[]);
    }
}

/// The built-in guest, which prints a line for each event.
fn idle(args: &[&str]) -> Vm {
    let mut vm = Vm::start(&[&["--cmdline", "idle"], args].concat());
    vm.wait_for("idle: ready");
    vm
}

#[track_caller]
fn expect_events(vm: &mut Vm) {
    vm.cli(&["inject", "local-software", "--wait", "--timeout", "170"])
        .success();
    vm.wait_for("event local-software on hart 0");
}
