//! `inject --sweep`. Its verdicts rest on timeouts, so those that matter run where time is counted.

use std::collections::BTreeMap;

use integration::*;

use crate::{assert_unharmed, label, windows};

/// A line of the listing.
#[derive(Debug)]
struct Line {
    place: String,
    verdict: String,
}

/// The timeout spans two of the guest's rounds.
fn sweep(vm: &mut Vm, event: &str, functions: &str) -> (Outcome, BTreeMap<u64, Line>) {
    let outcome = vm.cli(&["inject", event, "--sweep", functions, "--timeout=250ms"]);
    let parse = |line: &str| {
        let mut fields = line
            .strip_prefix("0x")?
            .split("  ")
            .map(str::trim)
            .filter(|field| !field.is_empty());
        let address = u64::from_str_radix(fields.next()?, 16).ok()?;
        let place = fields.next()?.into();
        Some((
            address,
            Line {
                place,
                verdict: fields.nth(1)?.into(),
            },
        ))
    };
    let lines = outcome.stdout.lines().filter_map(parse).collect();
    (outcome, lines)
}

/// Checks that these labels have these verdicts, and that every other instruction survived.
#[track_caller]
fn assert_verdicts((outcome, lines): &(Outcome, BTreeMap<u64, Line>), expected: &[(&str, &str)]) {
    let mut expected = BTreeMap::from_iter(
        expected
            .iter()
            .map(|&(name, verdict)| (label(name), verdict)),
    );
    for (address, line) in lines {
        let verdict = expected.remove(address).unwrap_or("survived");
        assert!(
            line.verdict.starts_with(verdict),
            "{} should be {verdict:?}\n{outcome}",
            line.place
        );
    }
    assert!(expected.is_empty(), "{outcome}");
}

mod on_server {
    use super::*;

    #[test]
    fn a_sweep_shows_progress_and_can_be_cancelled() {
        let mut vm = windows(&[]);
        let (mut client, ranges) = (vm.qmp(), json!([{"address": label("sound"), "length": 6}]));
        let arguments =
            json!({"event": "local-software", "ranges": ranges, "timeout": 1000, "job-id": "j"});
        client.send(json!({"execute": "sweep-sse", "arguments": arguments}).to_string());
        while client.event("JOB_PROGRESS")["data"]["done"] != 2 {}
        vm.qmp().call("job-cancel", json!({"id": "j"}));
        assert_eq!(client.result().unwrap()["cut-short"], "it was cancelled");
        assert_unharmed(&mut vm);
    }
}

mod counted {
    use super::*;

    #[test]
    fn sound_code_survives_an_event_at_each_instruction() {
        let mut vm = windows(&["--cpus", "2"]);
        let swept = sweep(&mut vm, "local-software", "sound");
        assert_verdicts(&swept, &[("sound_dead", "not reached: no hart ran it")]);
        let (outcome, lines) = swept;
        assert!(
            outcome
                .success()
                .stdout
                .ends_with("11 instructions: 10 survived, 1 not reached\n")
        );
        assert_unharmed(&mut vm);
        for address in lines.into_keys() {
            let seen = vm.stdout().matches(&format!(" at {address:#x},")).count();
            assert_eq!(
                seen,
                usize::from(address != label("sound_dead")),
                "{address:#x}"
            );
        }
    }

    mod on_server {
        use super::*;

        #[test]
        fn each_planted_bug_is_found_at_its_one_instruction() {
            let mut vm = windows(&[]);
            let swept = sweep(&mut vm, "local-software", "flawed");
            assert_verdicts(
                &swept,
                &[
                    ("window_crash", "crashed: the guest reported a failure"),
                    ("window_late_crash", "crashed: the guest reported a failure"),
                    (
                        "window_deadlock",
                        "hung: the handler on hart 0 did not complete",
                    ),
                    ("window_clobber", "changed registers: t2 0x1 -> 0x2"),
                    ("window_stall", "hung: the guest stopped running this code"),
                ],
            );
            swept.0.failure(&["failed at 5 of", "rolled back"]);
            assert_unharmed(&mut vm);
        }

        #[test]
        fn code_that_runs_once_is_swept_from_the_snapshot() {
            let mut vm = windows(&["--paused", "--cmdline", "rounds=0"]);
            assert_verdicts(
                &sweep(&mut vm, "local-software", "once"),
                &[("window_once", "crashed")],
            );
            assert_eq!(vm.qmp().call("query-status", json!({}))["running"], false);
            vm.cli(&["resume"]);
            vm.wait().success();
        }

        #[test]
        fn a_sweep_that_can_tell_nothing_fails() {
            let mut vm = windows(&[]);
            let (outcome, lines) = sweep(&mut vm, "local-high-ras", "sound");
            let outcome = outcome.failure(&["no instruction was reached"]);
            let verdict = &lines[&label("sound")].verdict;
            assert!(verdict.contains("unregistered"), "{outcome}");
            let (unreached, _) = sweep(&mut vm, "local-high-ras", "once");
            for outcome in [outcome, unreached] {
                let outcome = outcome.failure(&["has no handler"]);
                assert!(!outcome.stderr.contains("--timeout"), "{outcome}");
            }
            let (unreached, _) = sweep(&mut vm, "local-software", "once");
            unreached.failure(&["raise --timeout"]);
            sweep(&mut vm, "local-software", "nothing*")
                .0
                .failure(&["no symbol starts with"]);
            let ranges = json!([{"address": label("sound"), "length": u64::MAX}]);
            let refusal = vm.qmp().try_call(
                "sweep-sse",
                json!({"event": "local-software", "ranges": ranges}),
            );
            assert!(refusal.unwrap_err().desc.contains("262144 bytes"));
            assert_unharmed(&mut vm);

            let mut vm = Vm::start(&["--paused", "--cmdline", "panic", "--memory", "64M"]);
            vm.cli(&[
                "inject",
                "local-software",
                "--sweep",
                "sse_entry",
                "--timeout",
                "100s",
            ])
            .failure(&["crashes with no event injected"]);
        }
    }
}
