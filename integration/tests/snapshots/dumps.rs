//! Dumps, as gdb opens them.

use std::process::Command;

use integration::{Process, Vm, files, json};

use crate::Slot;

fn gdb(kernel: &str, core: &str, commands: &[&str]) -> String {
    let mut gdb = Command::new("gdb-multiarch");
    gdb.args(["-nx", "-batch", kernel, core]);
    gdb.args(commands.iter().flat_map(|command| ["-ex", command]));
    let outcome = Process::run(&mut gdb).success();
    assert!(!outcome.stderr.contains("core file"), "{outcome}");
    outcome.stdout
}

mod on_server {
    use super::*;

    #[test]
    fn gdb_shows_each_harts_registers_and_memory() {
        let (slot, kernel) = (Slot::new(), files::guest("survivor"));
        let mut vm = Vm::start(&["--kernel", &kernel, "--cpus", "6"]);
        vm.wait_for("ready");
        vm.cli(&["dump", &slot.path()]).success();
        vm.send("x");
        vm.wait_for("survived");

        let commands = [
            "info threads",
            "thread 2",
            "info registers ft1 fcsr",
            "thread 3",
            "p/d $tp",
            "info symbol $sp",
        ];
        let shown = gdb(&kernel, &slot.path(), &commands);
        // The second pattern of hart 1, and the stack of a handler on hart 2.
        for text in [
            "LWP 6",
            "0x3c6ef372fe94f82a",
            "0x55",
            "$1 = 2",
            "event_stacks + ",
        ] {
            assert!(shown.contains(text), "no {text} in {shown}");
        }
    }

    #[test]
    fn a_guest_that_has_panicked_can_be_dumped_but_not_saved() {
        let slot = Slot::new();
        let mut vm = Vm::start(&["--cmdline", "panic", "--on-reset", "pause"]);
        vm.wait_for_stderr("kept for a look");
        vm.cli(&["snapshot", &slot.path()])
            .failure(&["has ended", "dump"]);
        vm.cli(&["dump", &slot.path()]).success();
        let status = vm.qmp().call("query-status", json!({}));
        assert_eq!(status["status"], "guest-panicked");

        // The stack is not in the kernel's file, so only the dump can tell who called.
        let commands = ["info symbol $pc", "info symbol *(long *)($s0 - 8)"];
        let shown = gdb(&files::built_in_guest(), &slot.path(), &commands);
        assert_eq!(shown.matches(" in section .text").count(), 2, "{shown}");
    }
}
