//! The test finisher, and disk writes that a reset overtakes.

use crate::keyed;

#[test]
fn the_test_finisher_ends_a_run_as_the_sbi_does() {
    for (value, status, log) in [
        (0x5555, 0, ""),
        (0x3333, 3, "reported a failure"),
        (42 << 16 | 0x3333, 3, "code 42"),
        (0x7777, 4, "rebooted"),
    ] {
        let cmdline = format!("finisher={value}");
        let mut vm = keyed(&["--cmdline", &cmdline, "--on-reset", "exit"]);
        vm.send("sq");
        let outcome = vm.wait();
        assert!(!outcome.stdout.contains('!'), "the hart ran on");
        assert!(outcome.stderr.contains(log), "{}", outcome.stderr);
        assert_eq!(outcome.status.code(), Some(status));
    }

    let mut vm = keyed(&["--cmdline", &format!("finisher={}", 0x7777)]);
    vm.send("s");
    vm.wait_for("ready");

    let mut vm = keyed(&["--cmdline", "finisher=1"]);
    vm.send("sq");
    assert!(vm.wait().success().stdout.contains('!'));
}

mod on_server {
    mod as_root {
        use std::fs;

        use integration::linux::{Scratch, on_host};
        use integration::threads::{self, stop};
        use integration::{Vm, eventually, json};

        use crate::keyed;

        /// A VM whose write, as `key` starts it, waits in the kernel for a frozen file system.
        fn stalled(key: &str) -> (Vm, Scratch) {
            let scratch = Scratch::new(8);
            let disk = scratch.path("disk");
            on_host(&format!("truncate -s 1M {disk}"));
            let mut vm = keyed(&["--disk", &disk]);
            scratch.freeze();
            vm.send(key);
            threads::wait_for(&vm, "disk", 'D');
            // In this order, a test that fails thaws the disk before it waits for the VM to die.
            (vm, scratch)
        }

        #[test]
        fn a_write_that_a_reset_overtakes_never_stores_reused_memory() {
            for (key, length) in [("w", 512), ("W", 64 << 10)] {
                for reset in ["x", "rx"] {
                    let (mut vm, scratch) = stalled(key);
                    vm.send(reset);
                    eventually("the guest reuses its buffer, or is held", || {
                        let is_held = length > 512 && threads::state(&vm, "hart 0") == Some('S');
                        is_held || vm.stdout().contains("reused")
                    });
                    vm.qmp().call("query-status", json!({}));

                    // A stop lets the one system call finish, and shows what a kill would leave.
                    vm.signal(libc::SIGSTOP);
                    threads::wait_for(&vm, "hart 0", 'T');
                    scratch.thaw();
                    stop(&mut vm);
                    let disk = fs::read(scratch.path("disk")).unwrap();
                    let is_new = disk[..length].iter().all(|&byte| byte == b'w');
                    assert!(is_new, "{key}{reset} left other bytes");
                    vm.signal(libc::SIGCONT);
                    vm.wait_for("reused");
                }
            }
        }

        #[test]
        fn a_reset_that_waits_for_a_disk_holds_up_no_other_client() {
            for quit in [false, true] {
                let (mut vm, scratch) = stalled("W");
                let (mut first, mut other) = (vm.qmp(), vm.qmp());
                first.send(r#"{"execute": "system_reset"}"#);
                eventually("the reset is under way", || {
                    assert!(!other.events.iter().any(|event| event["event"] == "RESET"));
                    let refusal = other.try_call("cont", json!({})).err();
                    refusal.is_some_and(|error| error.desc.contains("waits for a write"))
                });
                if quit {
                    other.call("quit", json!({}));
                    assert!(first.result().unwrap_err().desc.contains("ended"));
                    scratch.thaw();
                    vm.wait().success();
                } else {
                    scratch.thaw();
                    first.result().unwrap();
                    other.event("RESET");
                    vm.wait_for("ready");
                }
            }
        }
    }
}
