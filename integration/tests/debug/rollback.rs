//! How a sweep keeps its checkpoint and goes back to it, and the state in which it leaves the VM.

use std::fs;

use integration::linux::on_host;
use integration::*;

use crate::{assert_unharmed, label, windows};

/// Starts the job `sweep` on one instruction, and returns its client. It goes on until it is ended.
fn begin_sweep(vm: &mut Vm, address: u64) -> Qmp {
    let (mut client, ranges) = (vm.qmp(), json!([{"address": address, "length": 2}]));
    let arguments =
        json!({"event": "local-software", "ranges": ranges, "timeout": 80_000, "job-id": "sweep"});
    client.send(json!({"execute": "sweep-sse", "arguments": arguments}).to_string());
    client
}

/// The same, once the `windows` guest has taken the event at this label.
fn sweep_at(vm: &mut Vm, name: &str) -> Qmp {
    let client = begin_sweep(vm, label(name));
    vm.wait_for(&format!("at {:#x}", label(name)));
    client
}

/// Cancels a job, and returns its reply.
fn cancel(vm: &mut Vm, mut client: Qmp, id: &str) -> Value {
    vm.qmp().call("job-cancel", json!({"id": id}));
    client.result().unwrap()
}

/// The command line's sweep of `sound`, once the guest has taken an event.
fn sweep_by_cli(vm: &mut Vm) -> Process {
    let mut command = hartbreak(&["inject", "local-software", "--sweep", "sound"]);
    let client = Process::spawn(command.args(["--timeout", "1000s", "--qmp", &vm.socket()]));
    vm.wait_for("local-software on 0");
    client
}

/// `windows` with so many MiB in use.
fn filled(mebibytes: u64, more: &str) -> [String; 8] {
    let (kernel, memory) = (files::guest("windows"), format!("{}M", mebibytes + 64));
    let cmdline = format!("fill={mebibytes} {more}");
    [
        "--kernel",
        &kernel,
        "--disable-ext",
        "kvm-pmu",
        "--memory",
        &memory,
        "--cmdline",
        &cmdline,
    ]
    .map(String::from)
}

fn start(arguments: &[String]) -> Vm {
    let mut vm = Vm::start(&Vec::from_iter(arguments.iter().map(String::as_str)));
    vm.wait_for("ready");
    vm
}

/// Sweeps with a roll-back, and checks that all of RAM is intact and the guest's own again.
fn sweep_and_roll_back(vm: &mut Vm) {
    let client = sweep_at(vm, "window_deadlock");
    let reply = cancel(vm, client, "sweep");
    assert_eq!(reply["cut-short"], "it was cancelled");
    assert_unharmed(vm);
    let maps = fs::read_to_string(format!("/proc/{}/maps", vm.id())).unwrap();
    assert!(!maps.contains("memfd"), "{maps}");
}

/// The host must have room for so many MiB once, and not twice.
fn sweep_a_quiet_and_a_busy_guest(mebibytes: u64) {
    sweep_and_roll_back(&mut start(&filled(mebibytes, "")));

    let mut vm = start(&filled(mebibytes, "churn=1"));
    let reply = begin_sweep(&mut vm, label("once")).result().unwrap();
    assert!(
        reply["cut-short"].to_string().contains("short of memory"),
        "{reply}"
    );
    assert_unharmed(&mut vm);
}

/// The `devices` guest on a disk, and an address that it does not run again.
fn with_disk(disk: &str) -> (Vm, u64) {
    let kernel = files::guest("devices");
    on_host(&format!("truncate -s 1M {disk}"));
    let mut vm = Vm::start(&[
        "--kernel",
        &kernel,
        "--disable-ext",
        "kvm-pmu",
        "--disk",
        disk,
    ]);
    vm.wait_for("ready");
    (vm, crate::symbol(&kernel, "_start"))
}

mod on_server {
    use super::*;

    #[test]
    fn a_killed_client_leaves_a_paused_vm_as_it_was_found() {
        let mut vm = windows(&[]);
        vm.cli(&["pause"]).success();
        vm.cli(&["dump", "before"]).success();
        sweep_by_cli(&mut vm).signal(libc::SIGKILL);
        eventually("the sweep has ended", || {
            vm.cli(&["dump", "after"]).status.success()
        });
        assert_eq!(vm.qmp().call("query-status", json!({}))["status"], "paused");
        on_host(&format!("cmp {} {}", vm.path("before"), vm.path("after")));
        vm.wait_for_stderr("rolled back");
    }

    #[test]
    fn a_lost_client_does_not_leave_the_guest_hung() {
        let mut vm = windows(&[]);
        drop(sweep_at(&mut vm, "window_deadlock"));
        eventually("the sweep has ended", || {
            vm.cli(&["dump", "core"]).status.success()
        });
        let state = vm.qmp().call("query-sse", json!({}));
        assert!(
            !state.to_string().contains(r#""state":"running""#),
            "{state}"
        );
        assert_unharmed(&mut vm);
    }

    #[test]
    fn ctrl_c_says_that_the_guest_was_rolled_back() {
        let mut vm = windows(&[]);
        let mut client = sweep_by_cli(&mut vm);
        client.signal(libc::SIGINT);
        client.wait().failure(&["cancelled", "rolled back once"]);
        assert_unharmed(&mut vm);
    }

    #[test]
    fn a_roll_back_that_fails_halfway_ends_the_vm() {
        let mut vm = windows(&[]);
        let (mut other, mut client) = (vm.qmp(), sweep_at(&mut vm, "sound"));
        // The devices are reset before KVM is asked for a new VM.
        on_host(&format!("prlimit --pid={} --nofile=3", vm.id()));
        other.call("job-cancel", json!({"id": "sweep"}));
        let reply = client.result().unwrap();
        assert!(
            reply["cut-short"]
                .to_string()
                .contains("Too many open files"),
            "{reply}"
        );
        assert_eq!(other.event("SHUTDOWN")["data"]["reason"], "host-error");
        vm.wait().failure(&["Too many open files"]);
    }

    #[test]
    fn a_reset_ends_a_sweep_and_a_paused_vm_stays_paused() {
        let mut vm = windows(&["--paused"]);
        let (mut client, mut other) = (sweep_at(&mut vm, "sound"), vm.qmp());
        other.call("system_reset", json!({}));
        assert!(client.result().unwrap_err().desc.contains("was reset"));
        assert_eq!(other.call("query-status", json!({}))["status"], "prelaunch");
        other.call("cont", json!({}));
        vm.wait_for("ready");
        assert_unharmed(&mut vm);
    }

    #[test]
    fn a_guest_that_has_written_its_disk_ends_as_it_would_with_no_sweep() {
        let dir = temp_dir();
        let (mut vm, entry) = with_disk(&dir.path().join("disk").display().to_string());
        vm.cli(&["pause"]).success();
        let mut client = begin_sweep(&mut vm, entry);
        client.event("RESUME");
        vm.send("wdq");
        let reply = client.result().unwrap();
        assert!(
            reply["cut-short"].to_string().contains("has written"),
            "{reply}"
        );
        vm.wait().success();
    }

    #[test]
    fn a_restored_vm_is_swept_while_its_file_is_truncated_and_is_saved_again() {
        let mut first = start(&filled(8, ""));
        let file = first.path("vm.snap");
        let save = ["snapshot", &file, "--force", "--then", "pause"];
        first.cli(&save).success();
        let mut vm = Vm::start(&["--restore", &file]);
        let client = sweep_at(&mut vm, "sound");
        fs::write(&file, "").unwrap();
        assert_eq!(cancel(&mut vm, client, "sweep")["rollbacks"], 1);
        vm.cli(&save).success();
        sweep_and_roll_back(&mut Vm::start(&["--restore", &file]));
    }

    #[test]
    fn a_storm_outlasts_the_crashes_and_hangs_of_a_sweep() {
        let mut vm = windows(&["--cpus", "2"]);
        let storm = |vm: &mut Vm, arguments: Value| {
            let mut client = vm.qmp();
            client.send(json!({"execute": "inject-storm", "arguments": arguments}).to_string());
            client.event("JOB_PROGRESS");
            client
        };
        let paced = json!({"event": "local-software", "hart": 1, "count": u64::MAX, "rate": 20, "job-id": "a"});
        let client = storm(&mut vm, paced);
        let reply = sweep_at(&mut vm, "window_crash").result().unwrap();
        assert_eq!(reply["instructions"][0]["result"], "crashed");
        assert!(cancel(&mut vm, client, "a")["stuck"].is_null());

        let _sweep = sweep_at(&mut vm, "window_deadlock");
        let waiting =
            json!({"event": "local-software", "count": 1, "timeout": 0.01, "job-id": "a"});
        let mut client = storm(&mut vm, waiting);
        client.event("JOB_PROGRESS");
        assert!(cancel(&mut vm, client, "a")["stuck"].is_null());
    }

    mod as_root {
        use integration::linux::Scratch;

        use super::*;

        #[test]
        fn a_stalled_disk_holds_up_neither_a_sweep_nor_quit_nor_sigterm() {
            let scratch = Scratch::new(8);
            for reason in ["host-qmp-quit", "host-signal"] {
                let (mut vm, entry) = with_disk(&scratch.path(reason));
                // It must be thawed before the VM is reaped, also if the test fails.
                let _thaw = Thaw(scratch.path(""));
                scratch.freeze();
                vm.send("w");
                vm.wait_for("submitted");
                let mut other = vm.qmp();
                other.call("stop", json!({}));
                let mut client = begin_sweep(&mut vm, entry);
                client.event("JOB_PROGRESS");
                vm.send("ealive\n.");
                vm.wait_for("alive");
                assert_eq!(cancel(&mut vm, client, "sweep")["rollbacks"], 1);

                let mut client = begin_sweep(&mut vm, entry);
                client.event("JOB_PROGRESS");
                match reason {
                    "host-signal" => vm.signal(libc::SIGTERM),
                    _ => drop(other.call("quit", json!({}))),
                }
                assert_eq!(other.event("SHUTDOWN")["data"]["reason"], reason);
                assert!(client.result().unwrap_err().desc.contains("VM ended"));
                // The kernel keeps the disk's thread until the thaw.
                threads::wait_for(&vm, "hartbreak", 'Z');
            }
        }

        struct Thaw(String);

        impl Drop for Thaw {
            fn drop(&mut self) {
                on_host(&format!("fsfreeze --unfreeze {} || true", self.0));
            }
        }

        mod alone {
            use super::*;

            /// Moves this process, and so the VMs that it starts, into a cgroup with a memory limit.
            fn limit_memory(mebibytes: u64) {
                let pid = std::process::id();
                on_host(&format!(
                    "cd /sys/fs/cgroup; [ -e cgroup.procs ] || mount -t cgroup2 none $PWD; cd $PWD
                     echo +memory > cgroup.subtree_control; mkdir -p {pid}/inner
                     echo {mebibytes}M > {pid}/memory.max; echo {pid} > {pid}/inner/cgroup.procs"
                ));
            }

            #[test]
            fn a_sweep_needs_memory_only_for_what_the_guest_writes_and_stops_short_of_the_limit() {
                // This file is on tmpfs, outside the limit.
                let mut saved = start(&filled(24, ""));
                let file = saved.path("vm.snap");
                saved.cli(&["snapshot", &file, "--then", "quit"]).success();

                limit_memory(190);
                sweep_a_quiet_and_a_busy_guest(96);

                // There is room for the reserve of 64 MiB, but not for the file's pages too.
                limit_memory(84);
                let mut vm = Vm::start(&["--restore", &file]);
                let refusal = begin_sweep(&mut vm, label("sound")).result().unwrap_err();
                assert!(refusal.desc.contains("short of memory"), "{refusal:?}");
                assert_unharmed(&mut vm);
            }
        }
    }

    mod long {
        mod alone {
            use super::super::*;

            /// The emulated host has 2 GiB.
            #[test]
            fn a_guest_that_uses_over_half_of_the_host_is_swept() {
                sweep_a_quiet_and_a_busy_guest(1126);
            }
        }
    }
}
