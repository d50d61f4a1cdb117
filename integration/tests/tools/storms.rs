use integration::{Qmp, json};
use serde_json::Value;

use crate::{assert_in_order, begin, start};

fn counts(object: &Value, names: &[&str]) -> Vec<u64> {
    names
        .iter()
        .map(|&name| object[name].as_u64().unwrap())
        .collect()
}

/// The model's own account of an event of hart 1.
fn account(qmp: &mut Qmp, event: &str) -> Value {
    let state = qmp.call("query-sse", json!({}));
    let events = state["harts"][1]["events"].as_array().unwrap();
    events
        .iter()
        .find(|each| each["event"] == event)
        .unwrap()
        .clone()
}

#[test]
fn every_raise_is_accounted_for_as_the_guest_saw_it() {
    let mut vm = start("2", "idle", "idle: ready");
    let args = [
        "inject",
        "global-software",
        "--count",
        "40",
        "--wait",
        "--timeout",
        "3m",
    ];
    let text = vm.cli(&args).success().stdout;
    assert_in_order(
        &text,
        &[
            "40 raised",
            "40 delivered (40 completed), 0 merged",
            "p99",
            "to entry",
            "to completion",
        ],
    );

    let mut qmp = vm.qmp();
    let storm = json!({"event": "local-software", "hart": 1, "count": 1000, "rate": 100_000, "timeout": 180});
    let report = qmp.call("inject-storm", storm);
    let names = ["raised", "delivered", "merged", "dropped", "completed"];
    let figures = counts(&report, &names);
    assert_eq!(
        figures,
        counts(&account(&mut qmp, "local-software"), &names)
    );
    assert!(
        figures[1] + figures[2] == 1000 && figures[1] > 0 && figures[2] > 0,
        "{report}"
    );
    let [entry, completion] = ["entry-ns", "completion-ns"]
        .map(|name| counts(&report[name], &["min", "p50", "p99", "max"]));
    assert!(
        entry.is_sorted() && entry[0] > 0 && entry[0] < completion[0],
        "{report}"
    );

    qmp.call("quit", json!({}));
    let console = vm.wait().success().stdout;
    assert_eq!(console.matches("event global-software").count(), 40);
    assert_eq!(
        console.matches("event local-software on hart 1").count() as u64,
        figures[1]
    );
}

mod on_server {
    use super::*;

    #[test]
    fn a_storm_that_cannot_be_delivered_says_why() {
        let mut vm = start("1", "shares", "shares: ready");
        vm.cli(&["pause"]).success();
        let mut storm = |pace: &[&str]| {
            vm.cli(
                &[
                    &[
                        "inject",
                        "local-low-ras",
                        "--count",
                        "5",
                        "--timeout",
                        "50ms",
                    ],
                    pace,
                ]
                .concat(),
            )
        };
        let outcome = storm(&["--rate", "1k"]).failure(&["after 5 of 5", "unregistered"]);
        assert_in_order(&outcome.stdout, &["0 delivered", "4 merged", "1 pending"]);
        storm(&["--wait"]).failure(&["after 1 of 5", "unregistered"]);
        storm(&[]).failure(&["--wait", "--rate"]);
        storm(&["--rate", "2000k"]).failure(&["1000000 Hz"]);
        storm(&["--wait", "--hart", "1"]).failure(&["no hart 1"]);
    }

    #[test]
    fn a_long_storm_shows_progress_outlives_a_reset_and_holds_nobody_up() {
        let mut vm = start("2", "idle", "idle: ready");
        let (mut stormer, mut other) = (vm.qmp(), vm.qmp());
        let endless = json!({"event": "local-software", "hart": 1, "count": u64::MAX, "rate": 200, "job-id": "a"});
        other.call("stop", json!({}));
        begin(&mut stormer, "inject-storm", endless.clone());
        while stormer.event("JOB_PROGRESS")["data"]["done"] == 0 {}
        assert!(
            other
                .try_call("inject-storm", endless.clone())
                .unwrap_err()
                .desc
                .contains("in use")
        );
        other.call("system_reset", json!({}));
        other.call("cont", json!({}));
        vm.wait_for("event local-software on hart 1");
        other.call("job-cancel", json!({"id": "a"}));
        let report = stormer.result().unwrap();
        let parts = counts(&report, &["dropped", "delivered", "merged", "pending"]);
        assert!(
            parts[0] > 0 && parts[1] > 0 && report["raised"] == parts.iter().sum::<u64>(),
            "{report}"
        );

        let (shown, status) = crate::interrupt(
            &vm,
            "inject local-low-ras --count 1000000000 --wait --timeout 3m",
            "of 1000000000 raised",
        );
        assert_in_order(&shown, &["delivered", "interrupted after"]);
        assert_eq!(status, Some(1));

        begin(&mut stormer, "inject-storm", endless);
        stormer.event("JOB_PROGRESS");
        other.call("quit", json!({}));
        vm.wait().success();
    }

    mod counted {
        use super::*;

        #[test]
        fn a_pause_longer_than_the_timeout_does_not_end_a_storm() {
            let mut vm = start("1", "idle", "idle: ready");
            let (mut stormer, mut other) = (vm.qmp(), vm.qmp());
            other.call("stop", json!({}));
            let storm =
                json!({"event": "local-software", "count": 3, "timeout": 0.2, "job-id": "a"});
            begin(&mut stormer, "inject-storm", storm);
            for _ in 0..4 {
                stormer.event("JOB_PROGRESS");
            }
            other.call("cont", json!({}));
            let report = stormer.result().unwrap();
            assert_eq!(report["completed"], 3, "{report}");
        }

        /// Where time is instructions, the guest keeps up however busy this machine is.
        #[test]
        fn a_rate_above_a_kilohertz_is_kept_evenly() {
            let mut vm = start("1", "idle", "idle: ready");
            let report = vm.qmp().call(
                "inject-storm",
                json!({"event": "local-software", "count": 201, "rate": 2000}),
            );
            let seconds = report["seconds"].as_f64().unwrap();
            assert!(
                (0.099..0.12).contains(&seconds) && report["delivered"].as_u64().unwrap() > 180,
                "{report}"
            );
        }
    }
}
