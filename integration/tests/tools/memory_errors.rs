use std::process::Command;

use integration::{Outcome, Process, Vm};

use crate::{assert_in_order, start};

fn inject(vm: &mut Vm, address: &str, more: &[&str]) -> Outcome {
    vm.cli(&[&["inject", "memory-error", "--address", address], more].concat())
}

const WAIT: [&str; 3] = ["--wait", "--timeout", "3m"];

/// How many pages the `ras` workload could allocate, and the highest of them.
fn heap(vm: &mut Vm, retired: u32) -> (u64, u64) {
    let line = vm.wait_for(&format!("ras: {retired} retired"));
    let words = Vec::from_iter(line.split(' '));
    let last = words.last().unwrap().trim_start_matches("0x");
    (
        words[3].parse().unwrap(),
        u64::from_str_radix(last, 16).unwrap(),
    )
}

#[test]
fn the_guest_decodes_each_report_and_never_allocates_the_page_again() {
    let mut vm = Vm::start(&["--cpus", "2", "--memory", "8M", "--cmdline", "ras"]);
    let (mut free, mut last) = heap(&mut vm, 0);
    let cases: [(&[&str], _, _); 4] = [
        (&[], "global-high-ras", "recoverable"),
        (&["--hart", "1"], "local-high-ras on hart 1", "recoverable"),
        (&["--severity", "Corrected"], "global-low-ras", "corrected"),
        (
            &["--severity", "corrected", "--hart", "0"],
            "local-low-ras on hart 0",
            "corrected",
        ),
    ];
    for ((options, event, severity), retired) in cases.into_iter().zip(1..) {
        let address = format!("{:#x}", last + 0x123);
        let reply = inject(&mut vm, &address, &[options, &WAIT].concat()).success();
        assert_in_order(&reply.stdout, &[event, "completed"]);
        vm.wait_for(&format!(
            "{severity} memory error at {address}: page {last:#x} retired"
        ));
        let after = heap(&mut vm, retired);
        assert!(
            after.0 == free - 1 && after.1 < last,
            "{free} {last:#x}, then {after:x?}"
        );
        (free, last) = after;
    }
    inject(&mut vm, "0x80400000", &["--severity", "fatal"]).success();
    vm.wait_for("fatal memory error at 0x80400000");
    assert_eq!(vm.wait().status.code(), Some(3));
}

mod on_server {
    use super::*;

    #[test]
    fn a_report_stays_until_the_guest_acknowledges_it_or_is_reset() {
        let mut vm = start("1", "idle", "idle: ready");
        vm.cli(&["pause"]).success();
        inject(&mut vm, "0x1000", &[]).failure(&["not in RAM", "0x8fffffff"]);
        inject(&mut vm, "0x88000000", &["--hart", "1"]).failure(&["no hart 1"]);
        vm.cli(&["inject", "memory-error"]).failure(&["--address"]);
        inject(&mut vm, "0x88001000", &[]).success();
        inject(&mut vm, "0x88002000", &[]).failure(&["not acknowledged"]);
        vm.cli(&["resume"]).success();
        assert!(vm.wait_for("ras:").contains("0x88001000"));
        inject(&mut vm, "0x88003000", &WAIT).success();
        assert!(vm.wait_for("ras:").contains("0x88003000"));

        vm.cli(&["pause"]).success();
        inject(&mut vm, "0x88004000", &[]).success();
        vm.cli(&["reset"]).success();
        inject(&mut vm, "0x88005000", &[]).success();
        vm.cli(&["resume"]).success();
        assert!(vm.wait_for("ras:").contains("0x88005000"));
    }

    #[test]
    fn a_snapshot_carries_an_unread_report() {
        let mut vm = start("1", "idle", "idle: ready");
        vm.cli(&["pause"]).success();
        inject(&mut vm, "0x88001000", &[]).success();
        vm.cli(&["snapshot", "saved"]).success();
        let mut copy = Vm::start(&["--restore", &vm.path("saved"), "--paused"]);
        inject(&mut copy, "0x88002000", &[]).failure(&["not acknowledged"]);
        copy.cli(&["resume"]).success();
        assert!(copy.wait_for("ras:").contains("0x88001000"));
    }

    #[test]
    fn the_device_tree_reserves_and_describes_the_sources() {
        let dir = integration::temp_dir();
        let dtb = dir.path().join("dtb").display().to_string();
        integration::run(&["--memory", "64M", "--dump-dtb", &dtb]).success();
        let tree = Process::run(Command::new("dtc").args(["-I", "dtb", &dtb])).success();
        let events = "sse-events = <0x00 0x8000 0x100000 0x108000>";
        assert_in_order(
            &tree.stdout,
            &[
                "reserved-memory",
                "hartbreak,ghes-v2",
                "<0x00 0x83fff000 0x00 0x1000>",
                "no-map",
                events,
            ],
        );
    }
}
