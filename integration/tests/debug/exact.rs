//! `inject --at`

use integration::*;

use crate::{assert_unharmed, label, windows};

fn inject_at(vm: &mut Vm, event: &str, place: &str, more: &[&str]) -> Outcome {
    vm.cli(&[&["inject", event, "--at", place], more].concat())
}

const PATIENT: &[&str] = &["--wait", "--timeout", "100s"];

#[test]
fn the_event_comes_just_before_the_instruction() {
    let mut vm = windows(&[]);
    let inside = format!("{:#x}", label("sound_inside"));
    // `sound` sets t1 to 1, and then to 2.
    for (place, name, t1) in [
        ("sound+2", "sound_long", 1),
        ("sound_reserve", "sound_reserve", 2),
        (&inside, "sound_inside", 2),
        ("sound_ebreak", "sound_ebreak", 2),
    ] {
        let outcome = inject_at(&mut vm, "local-software", place, PATIENT).success();
        assert!(outcome.stdout.ends_with(": completed\n"), "{outcome}");
        let expected = format!("local-software on 0 at {:#x}, t1={t1}", label(name));
        assert_eq!(vm.wait_for("local-software"), expected);
    }
    assert_unharmed(&mut vm);
}

mod on_server {
    use super::*;

    /// The other hart runs the same code, and has to be stepped past the breakpoint.
    #[test]
    fn only_a_hart_that_may_take_the_event_takes_it() {
        let mut vm = windows(&["--cpus", "2"]);
        for place in ["sound", "sound_inside", "sound_ebreak", "trap_return"] {
            for hart in ["0", "1"] {
                inject_at(
                    &mut vm,
                    "local-software",
                    place,
                    &[PATIENT, &["--hart", hart]].concat(),
                )
                .success();
                let line = vm.wait_for("local-software");
                assert!(
                    line.contains(&format!("on {hart} at {:#x}", label(place))),
                    "{line}"
                );
            }
            inject_at(&mut vm, "global-software", place, PATIENT).success();
            assert!(
                vm.wait_for("global-software")
                    .contains(&format!("on 0 at {:#x}", label(place)))
            );
        }
        assert_unharmed(&mut vm);
    }

    #[test]
    fn a_paused_guest_is_caught_at_its_first_time() {
        let mut vm = windows(&["--paused"]);
        let mut qmp = vm.qmp();
        let arguments =
            json!({"event": "local-software", "address": label("once"), "timeout": 100});
        qmp.send(json!({"execute": "inject-sse-at", "arguments": arguments}).to_string());
        wait_for_breakpoints(&mut vm);
        vm.cli(&["resume"]).success();
        assert_eq!(
            qmp.result().unwrap(),
            json!({"hart": 0, "pc": label("once")})
        );
        vm.wait_for(&format!("at {:#x}", label("once")));
    }

    #[test]
    fn what_goes_wrong_is_named() {
        let mut vm = windows(&[]);
        let brief = &["--timeout", "300ms"][..];
        for (event, place, more, words) in [
            (
                "local-software",
                "sound_dead",
                brief,
                &["no hart ran", "not raised"][..],
            ),
            (
                "local-software",
                "sound_long+2",
                brief,
                &["middle of an instruction"],
            ),
            (
                "local-software",
                "sound+1",
                brief,
                &["middle of an instruction"],
            ),
            ("local-software", "0x1000", brief, &["no RAM at 0x1000"]),
            ("local-software", "soun", brief, &["no symbol", "sound"]),
            ("local-software", "sound", &["--hart", "3"], &["no hart 3"]),
            (
                "local-software",
                "window_clobber",
                PATIENT,
                &["changed registers", "t2 0x1 -> 0x2"],
            ),
        ] {
            inject_at(&mut vm, event, place, more).failure(words);
        }
        eventually("the guest comes by", || {
            let outcome =
                inject_at(&mut vm, "local-high-ras", "sound", brief).failure(&["not raised"]);
            outcome.stderr.contains("unregistered")
        });
        assert_unharmed(&mut vm);
    }

    /// Waits until a command that another client has sent is at work.
    fn wait_for_breakpoints(vm: &mut Vm) {
        let mut qmp = vm.qmp();
        // Being refused for its address, this never holds breakpoints for longer than its own turn.
        let probe = json!({"event": "local-software", "address": 0});
        eventually("breakpoints are in use", || {
            let refusal = qmp.try_call("inject-sse-at", probe.clone()).unwrap_err();
            refusal.desc.contains("is using breakpoints")
        });
    }

    #[test]
    fn no_patch_is_saved_or_left_behind() {
        let mut vm = windows(&[]);
        let dead = label("sound_dead");
        let ranges = json!([{"address": dead, "length": 2}]);
        for (command, arguments) in [
            (
                "inject-sse-at",
                json!({"event": "local-software", "address": dead, "timeout": 1000}),
            ),
            (
                "sweep-sse",
                json!({"event": "local-software", "ranges": ranges, "timeout": 1000}),
            ),
        ] {
            let start = |vm: &mut Vm| {
                let mut qmp = vm.qmp();
                qmp.send(json!({"execute": command, "arguments": arguments}).to_string());
                wait_for_breakpoints(vm);
                qmp
            };
            let client = start(&mut vm);
            for copy in ["snapshot", "dump"] {
                vm.cli(&[copy, "copy"]).failure(&["is using breakpoints"]);
            }
            drop(client);
            assert_unharmed(&mut vm);

            let mut client = start(&mut vm);
            vm.cli(&["reset"]).success();
            assert!(client.result().unwrap_err().desc.contains("was reset"));
            vm.wait_for("ready");
            assert_unharmed(&mut vm);
        }
    }
}
