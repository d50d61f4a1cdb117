use integration::{Vm, eventually, files, json};

use crate::{assert_in_order, start};

/// Looks until the backtrace has `words`, as a hart may be on its way there.
#[track_caller]
pub fn backtrace_with(vm: &mut Vm, options: &[&str], words: &[&str]) -> String {
    let mut text = String::new();
    eventually(&format!("a backtrace has {words:?}"), || {
        text = vm.cli(&[&["backtrace"], options].concat()).success().stdout;
        words.iter().all(|word| text.contains(word))
    });
    text
}

#[test]
fn a_hart_that_hangs_with_interrupts_off_shows_where() {
    let mut vm = start("2", "hang", "is stuck");
    let text = backtrace_with(&mut vm, &[], &["hart 0: idle", "wait_for_device"]);
    assert_in_order(
        &text,
        &[
            "hart 1: busy, interrupts off",
            "wait_for_device+0x",
            "flush_disk_cache+0x",
        ],
    );
    vm.cli(&["pause"]).success();
    let [own, given] = [
        &["backtrace"][..],
        &["backtrace", "--symbols", &files::built_in_guest()],
    ]
    .map(|args| vm.cli(args).success());
    assert_eq!((own.stdout, own.stderr), (given.stdout, String::new()));
}

mod on_server {
    use super::*;

    #[test]
    fn corrupt_stacks_and_page_tables_only_cut_a_trace_short() {
        for (case, returns) in [
            ("circle", 3),
            ("deep", 128),
            ("device", 0),
            ("odd", 0),
            ("tables", 0),
        ] {
            let cmdline = format!("case={case}");
            let mut vm = Vm::start(&[
                "--cpus",
                "2",
                "--kernel",
                &files::guest("bad-stack"),
                "--cmdline",
                &cmdline,
            ]);
            vm.wait_for("bad-stack: ready");
            let text = backtrace_with(&mut vm, &[], &["bad_stack+0x0"]);
            assert_in_order(
                &text,
                &["bad_stack+0x0", "bad_stack_caller+0x", "hart 1: stopped"],
            );
            assert_eq!(text.matches('#').count(), 2 + returns, "{case}: {text}");

            let (mut qmp, mut harts) = (vm.qmp(), json!(null));
            eventually("both harts have samples", || {
                harts = qmp.call("profile", json!({"rate": 200, "duration": 0.05}))["harts"].take();
                harts[0]["stacks"] != json!([]) && harts[1]["stopped"] != 0
            });
            let sampled = harts[0]["stacks"][0][0].as_str().unwrap();
            assert_eq!(sampled.split(' ').count(), 2 + returns, "{case}: {harts}");
            assert_eq!(
                (&harts[1]["stacks"], &harts[1]["idle"]),
                (&json!([]), &json!(0))
            );
        }
    }

    #[test]
    fn a_read_of_memory_ends_where_ram_does() {
        let mut vm = Vm::start(&["--paused", "--memory", "64M"]);
        let mut qmp = vm.qmp();
        for (address, data) in [(0x83ff_fffe, "0000"), (0x1000_0000, ""), (u64::MAX, "")] {
            let range = json!({"address": address, "size": 8});
            assert_eq!(qmp.call("query-memory", range)["data"], data);
        }
    }

    #[test]
    fn symbols_are_those_of_the_kernel_that_runs_and_follow_it_where_it_moves() {
        let dir = integration::temp_dir();
        let path = |name| dir.path().join(name).display().to_string();
        std::fs::copy(files::built_in_guest(), path("kernel")).unwrap();
        let mut vm = Vm::start(&["--kernel", &path("kernel"), "--cmdline", "hang"]);
        vm.wait_for("is stuck");
        std::fs::remove_file(path("kernel")).unwrap();
        std::fs::copy(files::guest("bad-stack"), path("kernel")).unwrap();
        // Once it has printed, it is in no callee.
        eventually("the hart hangs", || {
            let text = backtrace_with(&mut vm, &[], &["wait_for_device"]);
            text.lines()
                .any(|line| line.contains("#0") && line.contains("wait_for_device"))
        });

        let mut qmp = vm.qmp();
        let stvec = qmp.call("query-kernel", json!({}))["trap-vectors"][0]
            .as_u64()
            .unwrap();
        let pc = qmp.call("query-stacks", json!({}))[0]["stack"][0]["pc"]
            .as_u64()
            .unwrap();
        let linked = |address| address + 0xffff_ffff_0000_0000_u64;
        let map = format!(
            "{:x} T trap_entry\r\n{:x} t <b>\x1b[2J\r\n",
            linked(stvec),
            linked(pc - 64)
        );
        std::fs::write(path("map"), map).unwrap();
        backtrace_with(&mut vm, &["--symbols", &path("map")], &["<b>\\u{1b}[2J+0x"]);

        std::fs::write(path("map"), format!("{:x} T trap_entry\n", stvec + 8)).unwrap();
        let wrong = vm.cli(&["backtrace", "--symbols", &path("map")]).success();
        assert!(
            wrong.stderr.contains("another build") && !wrong.stdout.contains("+0x"),
            "{wrong}"
        );
        let at = ["inject", "local-software", "--at", "trap_entry"];
        vm.cli(&[&at[..], &["--symbols", &path("map")]].concat())
            .failure(&["another build"]);
    }
}
