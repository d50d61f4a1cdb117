use integration::{eventually, json};

use crate::backtraces::backtrace_with;
use crate::{assert_in_order, begin, share, start};

/// Time is instructions here, which is what the workload's shares are of. In 4,000 samples
/// of it a share's standard deviation is under half a point.
mod counted {
    use super::*;

    #[test]
    fn known_shares_come_out_right_also_where_interrupts_are_off() {
        let mut vm = start("1", "shares", "shares: ready");
        for (options, line) in [(&[][..], "::round;"), (&["--pc-only"], "")] {
            let args = [
                &[
                    "profile",
                    "--rate",
                    "4999",
                    "--duration",
                    "800ms",
                    "-o",
                    "folded",
                ],
                options,
            ]
            .concat();
            let table = vm.cli(&args).success().stdout;
            for (name, truth) in [
                ("::masked_60", 60.0),
                ("::masked_30", 30.0),
                ("::unmasked_10", 10.0),
            ] {
                assert!((share(&table, name) - truth).abs() <= 3.0, "{table}");
            }
            let folded = std::fs::read_to_string(vm.path("folded")).unwrap();
            let mut stacks = folded
                .lines()
                .filter(|stack| stack.contains("::masked_60 "))
                .peekable();
            assert!(stacks.peek().is_some());
            assert!(
                stacks.all(|stack| stack.contains(line) && stack.contains(';') != line.is_empty()),
                "{folded}"
            );
        }
    }

    /// A sample wakes an idle hart, so the rate is low enough that it sleeps again before the next.
    #[test]
    fn idle_harts_are_told_from_busy_ones() {
        let mut vm = start("2", "hang", "is stuck");
        backtrace_with(&mut vm, &[], &["hart 0: idle"]);
        for options in [&["-o", "graph.SVG"][..], &["--pc-only"]] {
            let args = [&["profile", "--rate", "50", "--duration", "0.1"], options].concat();
            let table = vm.cli(&args).success().stdout;
            assert_in_order(
                &table,
                &["hart 0:   0.0% busy 100.0% idle", "hart 1: 100.0% busy"],
            );
            assert_eq!(share(&table, "wait_for_device"), 100.0);
        }
        let svg = std::fs::read_to_string(vm.path("graph.SVG")).unwrap();
        assert_in_order(&svg, &["<svg", "flush_disk_cache (", "</svg>"]);
        vm.cli(&[
            "profile",
            "--hart",
            "0",
            "--rate=50",
            "--duration=50ms",
            "-o",
            "graph.SVG",
        ])
        .failure(&["no hart was busy"]);
        assert_eq!(std::fs::read_to_string(vm.path("graph.SVG")).unwrap(), svg);
    }
}

mod on_server {
    use super::*;

    #[test]
    fn a_long_profile_can_be_ended_early_and_holds_nobody_up() {
        let mut vm = start("1", "hang", "is stuck");
        vm.cli(&["profile", "--duration", "1h", "-o", "no/such/folder"])
            .failure(&["cannot write"]);
        vm.cli(&["profile", "--rate", "1000k"])
            .failure(&["10000 Hz"]);
        vm.cli(&["profile", "--hart", "0,1"])
            .failure(&["no hart 1"]);
        let (shown, status) = crate::interrupt(&vm, "profile --rate 200 --duration 1h", "Ctrl-C");
        assert_in_order(&shown, &["0%", "hart 0:"]);
        assert_eq!(status, Some(0));

        let (mut first, mut second) = (vm.qmp(), vm.qmp());
        let (long, short) = (
            json!({"rate": 200, "duration": 3600, "job-id": "a"}),
            json!({"rate": 200, "duration": 0.01}),
        );
        begin(&mut first, "profile", long.clone());
        first.event("JOB_PROGRESS");
        assert!(
            second
                .try_call("profile", short.clone())
                .unwrap_err()
                .desc
                .contains("another client")
        );
        second.call("system_reset", json!({}));
        vm.wait_for("is stuck");
        drop(first);
        eventually("a client that leaves ends its profile", || {
            second.try_call("profile", short.clone()).is_ok()
        });
        let timers = format!("/proc/{}/timers", vm.id());
        eventually("no timer is left", || {
            std::fs::read_to_string(&timers).unwrap().is_empty()
        });

        begin(&mut second, "profile", long);
        second.event("JOB_PROGRESS");
        vm.cli(&["quit"]).success();
        vm.wait().success();
    }
}
