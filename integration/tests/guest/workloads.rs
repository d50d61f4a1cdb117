//! The workloads that a user meets first, and the command line.

use std::fs;

use integration::{Vm, json, run, temp_dir};

use crate::{assert_says, boot};

const GUEST_FAILED: Option<i32> = Some(3);

#[test]
fn with_no_command_line_it_greets_and_asks_every_hart() {
    let outcome = run(&["--cpus", "3"]).success();
    assert_says(&outcome, &["3 harts, 256 MiB", "SSE: by its alias"]);
    assert_says(
        &outcome,
        &["backtrace of hart 2", "hart_main+", "Powering off."],
    );
}

#[test]
fn the_demo_names_the_function_that_hangs() {
    let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "demo ms=100"]);
    vm.wait_for("demo: hart 1 is stuck with interrupts off");
    vm.cli(&["inject", "local-software", "--hart", "1"])
        .success();
    vm.wait_for("backtrace of hart 1, interrupts off:");
    assert!(vm.wait_for("#0").contains("demo::wait_for_device+"));
    assert!(vm.wait_for("#1").contains("demo::flush_disk_cache+"));
    assert_says(&vm.wait().success(), &["by SSE overflow", "demo: done"]);
}

mod on_server {
    use super::*;

    #[test]
    fn idle_reports_every_event() {
        let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "idle"]);
        let mut qmp = vm.qmp();
        vm.wait_for("idle: ready");
        for kind in ["software", "high-ras", "low-ras"] {
            qmp.call(
                "inject-sse",
                json!({"event": format!("local-{kind}"), "hart": 1}),
            );
            vm.wait_for(&format!("event local-{kind} on hart 1"));
            qmp.call("inject-sse", json!({"event": format!("global-{kind}")}));
            vm.wait_for(&format!("event global-{kind} on hart"));
        }
        qmp.call("inject-sse", json!({"event": "pmu-overflow", "hart": 0}));
        vm.wait_for("event pmu-overflow on hart 0");
    }

    #[test]
    fn an_nmi_gets_a_backtrace_from_every_hart() {
        let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "hang"]);
        vm.wait_for("hang: hart 1 is stuck");
        vm.qmp().call("inject-nmi", json!({}));
        let wanted = [
            "backtrace of hart 0",
            "backtrace of hart 1",
            "wait_for_device",
        ];
        integration::eventually("both backtraces", || {
            wanted.iter().all(|text| vm.stdout().contains(text))
        });
    }

    #[test]
    fn the_watchdog_catches_a_machines_only_hart() {
        let outcome = boot(1, "hang watchdog");
        assert_eq!(outcome.status.code(), GUEST_FAILED, "{outcome}");
        assert_says(&outcome, &["hard lockup on hart 0", "wait_for_device+"]);
    }

    #[test]
    fn a_handler_that_blocks_is_a_panic() {
        let outcome = boot(1, "panic handler");
        assert_eq!(outcome.status.code(), GUEST_FAILED, "{outcome}");
        // The backtrace leads through the entry code into what the event interrupted.
        assert_says(&outcome, &["may not lock, allocate or block", "sse_entry+"]);
        assert_says(&outcome, &["workloads::simple::panic+"]);
    }

    #[test]
    fn every_hart_is_masked_before_power_off() {
        let dir = temp_dir();
        let trace = dir.path().join("trace").display().to_string();
        run(&["--cpus", "3", "--trace", &trace]).success();
        let trace = fs::read_to_string(trace).unwrap();
        let masks = trace
            .lines()
            .rev()
            .take_while(|line| line.contains("hart_mask"));
        assert_eq!(masks.count(), 3, "{trace}");
    }

    #[test]
    fn a_wrong_command_line_says_what_would_be_right() {
        for (workload, words) in [
            (
                "slftest",
                "no workload `slftest`. There are: hello idle demo selftest",
            ),
            ("demo speed=3", "demo has no option `speed`. It has: rate"),
            ("demo rate=0", "rate=0: expected a whole number from 1"),
            ("stress storm=maybe", "use `storm` or `storm=off`"),
            ("transport=bridge", "use standard or alias"),
            ("without=zbb", "use zabha, zacas or both"),
            ("selftest only=nothing", "no test has `nothing` in its name"),
        ] {
            let outcome = boot(1, workload);
            assert_eq!(outcome.status.code(), GUEST_FAILED, "{outcome}");
            assert_says(&outcome, &[words]);
        }
    }

    #[test]
    fn case_spacing_and_order_do_not_matter() {
        let outcome = boot(
            1,
            " Only=THROUGH-GP\tSelfTest injections=1,000 transport=alias\r\n",
        );
        assert_says(&outcome.success(), &["1 passed, 0 failed"]);
    }
}
