//! What a restored guest finds.

use integration::{Vm, files, json, place};

use crate::{Slot, expect_events, idle};

fn survivor(cpus: &str, cmdline: &str, args: &[&str]) -> Vm {
    let kernel = files::guest("survivor");
    let shape = ["--kernel", &kernel, "--cpus", cpus, "--cmdline", cmdline];
    Vm::start(&[&shape[..], &["--disable-ext", "kvm-pmu"], args].concat())
}

fn survive(cmdline: &str, args: &[&str]) {
    let (slot, mut vm) = (Slot::new(), survivor("6", cmdline, args));
    vm.wait_for("ready");
    vm.cli(&["pause"]).success();
    let events = vm.qmp().call("query-sse", json!({}));
    slot.cycle(&mut vm);
    slot.cycle(&mut vm);
    assert_eq!(
        vm.qmp().call("query-sse", json!({}))["harts"],
        events["harts"]
    );
    vm.send("x");
    vm.wait_for("survived");
    vm.wait().success();
}

/// The guest panics at the first corruption, which fails the next snapshot or the last wait.
fn storm(cycles: usize) {
    let mut vm = Vm::start(&["--cpus", "3", "--cmdline", "stress storm hotplug"]);
    vm.wait_for("stress: ready");
    let (slot, mut delivered) = (Slot::new(), 0);
    for _ in 0..cycles {
        let mut qmp = vm.qmp();
        let wait = json!({"event": "global-low-ras", "wait": true, "timeout": 170});
        qmp.call("inject-sse", wait);
        let mut count = || {
            let events = qmp.call("query-sse", json!({}));
            let mut global = events["global"].as_array().unwrap().iter();
            let software = global.rfind(|event| event["event"] == "global-software");
            software.unwrap()["delivered"].as_u64().unwrap()
        };
        let first = count();
        assert!(first >= delivered, "the counts go on from the snapshot's");
        integration::eventually("the storm goes on", || count() > first);
        delivered = first + 1;
        slot.cycle(&mut vm);
    }
    // Only a round that begins after the last restore audits all that came before.
    vm.wait_for(" operations, ");
    vm.wait_for(" operations, ");
}

mod on_every_profile {
    use super::*;

    #[test]
    fn registers_timers_counters_and_nested_handlers_survive() {
        survive(
            if place::profile() == "rich" {
                "vector=1"
            } else {
                ""
            },
            &[],
        );
    }

    #[test]
    fn a_guest_in_a_storm_survives_cycles() {
        storm(if place::long() { 20 } else { 5 });
    }

    #[test]
    fn the_stored_snapshot_of_version_1_goes_on() {
        let (slot, stored) = (
            Slot::new(),
            files::source("vmm/tests/snapshots/version-1.snap.gz"),
        );
        integration::linux::on_host(&format!("busybox gunzip -c {stored} > {}", slot.path()));
        let mut vm = slot.restore(&["--verify"]);
        vm.send("x");
        assert_eq!(vm.wait().success().stdout, "!\n");
    }
}

mod on_server {
    #[test]
    fn a_guest_with_the_plic_survives_on_a_host_with_the_aia() {
        super::survive("", &["--disable-ext", "aia"]);
    }

    /// On one CPU, since this KVM can lose a register write when a hart's thread moves.
    mod on_linux7 {
        mod one_cpu {
            #[test]
            fn state_survives_on_a_later_kernel() {
                crate::state::survive("", &[]);
            }
        }
    }

    mod as_root {
        use integration::{Process, hartbreak};

        use super::super::*;

        #[test]
        fn a_guest_that_uses_standard_sse_needs_the_bridge() {
            let bridge = |action| Process::run(&mut hartbreak(&["bridge", action])).success();
            bridge("install");
            let slot = Slot::new();
            // The bridge must go even if this fails, or it would change the tests that follow.
            let with_bridge = std::panic::catch_unwind(|| {
                survive("transport=standard", &[]);
                let mut vm = idle(&[]);
                slot.cycle(&mut vm);
                expect_events(&mut vm);
            });
            bridge("remove");
            with_bridge.unwrap();
            slot.restore(&[]).wait().failure(&["bridge install"]);
        }
    }
}

#[test]
fn harts_that_are_starting_and_stopping_survive() {
    let (slot, mut vm) = (Slot::new(), survivor("5", "churn=1", &[]));
    for _ in 0..if place::long() { 40 } else { 8 } {
        vm.wait_for("round ");
        slot.cycle(&mut vm);
    }
    vm.wait_for("round ");
    vm.wait_for("round ");
}

#[test]
fn a_vm_that_has_not_started_can_be_saved_and_restored_paused() {
    let (slot, mut vm) = (Slot::new(), Vm::start(&["--paused", "--cpus", "2"]));
    slot.put(&mut vm);
    let mut vm = slot.restore(&["--paused"]);
    assert_eq!(vm.qmp().call("query-status", json!({}))["running"], false);
    assert_eq!(vm.stdout(), "");
    vm.cli(&["resume"]);
    assert!(vm.wait().success().stdout.contains("2 harts, 256 MiB"));
}

#[test]
fn the_options_come_back_and_the_built_in_guest_reboots() {
    let mut vm = idle(&[
        "--cpus",
        "2",
        "--memory",
        "64M",
        "--nmi-event",
        "0xffff0001",
    ]);
    let slot = Slot::new();
    slot.cycle(&mut vm);
    assert!(vm.cli(&["status", "--json"]).stdout.contains("0xffff0001"));
    vm.cli(&["reset"]).success();
    vm.wait_for("2 harts, 64 MiB");
    vm.wait_for("idle: ready");
    expect_events(&mut vm);
    slot.restore(&["--cpus", "4"])
        .wait()
        .failure(&["--cpus", "--restore"]);
}

#[test]
fn a_restored_guest_reboots_only_into_a_kernel_that_is_given() {
    let (slot, mut vm) = (Slot::new(), survivor("6", "", &[]));
    vm.wait_for("ready");
    slot.cycle(&mut vm);
    vm.cli(&["reset"]).failure(&["no kernel", "--kernel"]);
    let mut vm = slot.restore(&["--kernel", &files::built_in_guest()]);
    vm.cli(&["reset"]);
    assert!(vm.wait().success().stdout.contains("Powering off."));
}
