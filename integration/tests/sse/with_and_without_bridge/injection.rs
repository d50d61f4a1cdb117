//! What `inject-sse` does and says, checked against a guest whose state is known.
//! guests/src/bin/inject-target.rs describes its harts.

use integration::place::transports;
use integration::{Qmp, Value, Vm, eventually, json};

use crate::start_guest;

const UNREGISTERED: u32 = 1;
const DISABLED: u32 = 2;
const MASKED: u32 = 3;
const STUCK: u32 = 4;
const NEVER_STARTED: u32 = 5;
const STOPPED: u32 = 6;

fn with_inject_target(test: impl Fn(&mut Vm, &mut Qmp)) {
    for transport in transports() {
        let mut vm = start_guest("inject-target", 7, transport, "");
        vm.wait_for("ready");
        let mut qmp = vm.qmp();
        test(&mut vm, &mut qmp);
    }
}

/// Generous, where the handler is expected to complete.
fn inject_and_wait(qmp: &mut Qmp, mut arguments: Value) -> Value {
    (arguments["wait"], arguments["timeout"]) = (json!(true), json!(120));
    let reply = qmp.call("inject-sse", arguments);
    assert_eq!(reply["status"], "completed");
    reply
}

fn inject_local(qmp: &mut Qmp, hart: u32) -> Value {
    qmp.call(
        "inject-sse",
        json!({"event": "local-software", "hart": hart}),
    )
}

fn why_not(qmp: &mut Qmp, hart: u32) -> String {
    let arguments = json!({"event": "local-software", "hart": hart, "wait": true, "timeout": 0.05});
    qmp.try_call("inject-sse", arguments).unwrap_err().desc
}

/// `local-software` on a hart, as `query-sse` shows it.
fn local_software(qmp: &mut Qmp, hart: u32) -> Value {
    let all = qmp.call("query-sse", json!({}));
    let mut events = all["harts"][hart as usize]["events"]
        .as_array()
        .unwrap()
        .iter();
    events
        .find(|event| event["event"] == "local-software")
        .unwrap()
        .clone()
}

#[test]
fn each_event_reaches_its_handler() {
    with_inject_target(|vm, qmp| {
        // `global-low-ras` prefers a masked hart, and so goes elsewhere.
        for event in [
            "local-high-ras",
            "pmu-overflow",
            "local-low-ras",
            "global-low-ras",
            "local-software",
            "global-software",
            "global-high-ras",
        ] {
            let hart = inject_and_wait(qmp, json!({"event": event}))["hart"].clone();
            assert!(hart == 0 || event == "global-low-ras" && hart != MASKED);
            vm.wait_for(&format!("{event} on {hart}"));
        }
    });
}

#[test]
fn an_injected_overflow_names_its_counter() {
    with_inject_target(|vm, qmp| {
        for (counter, bitmap) in [
            (json!(1), "0b10"),
            (json!(0), "0b01"),
            (Value::Null, "0b00"),
        ] {
            inject_and_wait(qmp, json!({"event": "pmu-overflow", "counter": counter}));
            assert_eq!(vm.wait_for("overflowed"), format!("overflowed {bitmap}"));
        }
    });
}

#[test]
fn what_cannot_run_says_why_and_runs_once_it_can() {
    with_inject_target(|vm, qmp| {
        assert_eq!(inject_local(qmp, STUCK)["status"], "ready");
        vm.wait_for("local-software on 4");
        for (hart, reason, words) in [
            (UNREGISTERED, "unregistered", "unregistered"),
            (DISABLED, "disabled", "disabled"),
            (MASKED, "masked", "masked"),
            (STUCK, "handler-running", "handler still running"),
            (NEVER_STARTED, "hart-stopped", "hart stopped"),
            (STOPPED, "hart-stopped", "hart stopped"),
        ] {
            for merged in [false, true] {
                let reply = inject_local(qmp, hart);
                let said = json!([reply["status"], reply["reason"], reply["merged"]]);
                assert_eq!(said, json!(["pending", reason, merged]), "hart {hart}");
            }
            let error = why_not(qmp, hart);
            assert!(error.contains(words) && error.contains("merged"), "{error}");
        }

        inject_and_wait(qmp, json!({"event": "global-high-ras"}));
        vm.wait_for("released");
        for (hart, runs) in [
            (UNREGISTERED, 1),
            (DISABLED, 1),
            (MASKED, 1),
            (STUCK, 2),
            (STOPPED, 0),
        ] {
            eventually("the handlers have completed", || {
                local_software(qmp, hart)["completed"] == runs
            });
            let event = local_software(qmp, hart);
            assert_eq!(
                json!([event["merged"], event["pending"]]),
                json!([2, runs == 0])
            );
            let printed = vm
                .stdout()
                .matches(&format!("local-software on {hart}"))
                .count();
            assert_eq!(printed, runs);
        }
    });
}

/// Here the wait is the first that the VMM hears of the hart since it stopped.
#[test]
fn a_wait_reports_a_stop_that_kvm_kept_quiet() {
    with_inject_target(|_, qmp| {
        let error = why_not(qmp, STOPPED);
        assert!(
            error.contains("hart stopped") && !error.contains("merged"),
            "{error}"
        );
        assert_eq!(local_software(qmp, STOPPED)["state"], "unused");
    });
}

mod on_server {
    /// Where time is instructions, the handler is sure to be entered before the wait ends.
    mod counted {
        use super::super::*;

        #[test]
        fn a_wait_reports_a_handler_that_hangs() {
            with_inject_target(|vm, qmp| {
                let error = why_not(qmp, STUCK);
                assert!(error.contains("handler still running on hart 4"), "{error}");
                vm.wait_for("local-software on 4");
            });
        }
    }
}
