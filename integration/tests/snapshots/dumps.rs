//! Dumps, as gdb and crash open them.

use std::process::Command;

use integration::{Process, Vm, files, json};

use crate::Slot;

/// The offset of the flags in an ELF header, and two bits of them.
const E_FLAGS: usize = 48;
const FLOAT_ABI: u8 = 0b110;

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

    mod long {
        mod debug_info {
            use integration::assert_in_order;
            use integration::linux::Guest;

            use super::super::*;

            /// The panic takes the other CPUs offline, and each must still get its own registers.
            #[test]
            fn crash_shows_the_stack_of_each_cpu_after_a_panic() {
                let panic = "taskset 2 sh -c 'echo c > /proc/sysrq-trigger'";
                let (guest, slot) = (Guest::new(&[], panic), Slot::new());
                let mut vm = guest.start("", &["--cpus", "2", "--on-reset", "pause"]);
                vm.wait_for_stderr("kept for a look");
                vm.cli(&["dump", &slot.path()]).success();
                drop(vm);

                let root = files::debug_info();
                let mut crash = Command::new(format!("{root}/usr/bin/crash"));
                crash.env(
                    "LD_LIBRARY_PATH",
                    format!("{root}/usr/lib/riscv64-linux-gnu"),
                );
                let mut crash =
                    Process::spawn(crash.args([format!("{root}/vmlinux-indexed"), slot.path()]));
                crash.send("bt -a\nquit\n");
                let outcome = crash.wait().success();
                let shown = outcome.to_string();
                for complaint in ["cannot retrieve registers", "cannot find", "INCOMPLETE"] {
                    assert!(!shown.contains(complaint), "{shown}");
                }
                let stacks = [
                    "CPU: 0 ",
                    "handle_IPI at",
                    "CPU: 1 ",
                    "panic at",
                    "write_sysrq_trigger at",
                    "vfs_write at",
                ];
                assert_in_order(&outcome.stdout, &stacks);
            }
        }
    }

    #[test]
    fn gdb_shows_each_harts_registers_and_memory() {
        let (slot, kernel) = (Slot::new(), files::guest("survivor"));
        // Linux is built for the soft-float ABI, from which gdb would conclude that there is no FPU.
        let mut elf = std::fs::read(&kernel).unwrap();
        elf[E_FLAGS] &= !FLOAT_ABI;
        std::fs::write(slot.beside("soft-float"), elf).unwrap();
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
        let shown = gdb(&slot.beside("soft-float"), &slot.path(), &commands);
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
