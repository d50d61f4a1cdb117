//! From Linux 7.1, KVM forgets a CSR write if the thread visits another CPU before the guest runs.

use std::process::Command;

use integration::{Process, Vm, files};

/// Keeps the host's scheduler moving threads, until it is dropped.
pub fn scheduler_load() -> [Process; 3] {
    let script = files::source("integration/tests/kvm/load.py");
    let mut load = [(); _].map(|()| Process::spawn(Command::new("python3").arg(&script)));
    for process in &mut load {
        process.wait_for("loading");
    }
    load
}

fn corrupt_nothing_under_load(harts: &str, thousands: u32) {
    let _load = scheduler_load();
    let (kernel, cmdline) = (files::guest("registers"), format!("events={thousands}000"));
    let mut vm = Vm::start(&["--kernel", &kernel, "--cpus", harts, "--cmdline", &cmdline]);
    for done in 1..=thousands {
        vm.wait_for(&format!("fired {done}000"));
    }
    let handled = vm.wait().success().figure("handled");
    assert_eq!(handled, f64::from(thousands * 1000));
}

mod on_server {
    mod on_linux7 {
        use std::io::Write;
        use std::os::unix::net::UnixStream;

        use integration::linux::on_host;
        use integration::{Process, Vm, eventually, hartbreak};

        use crate::{hart_thread, thread_status};

        mod with_and_without_bridge {
            use crate::csr_writes::corrupt_nothing_under_load;

            #[test]
            fn events_corrupt_nothing_under_load() {
                corrupt_nothing_under_load("2", 10);
            }

            mod long {
                #[test]
                fn a_million_events_corrupt_nothing_under_load() {
                    super::corrupt_nothing_under_load("2", 900);
                    super::corrupt_nothing_under_load("4", 100);
                }
            }
        }

        fn allowed(thread: u64) -> String {
            thread_status(thread, "Cpus_allowed_list")
        }

        #[test]
        fn a_hart_is_pinned_only_around_events_and_within_its_affinity() {
            let mut vm = Vm::start(&["--cmdline", "idle"]);
            vm.wait_for("idle: ready");
            let (thread, socket) = (hart_thread(&mut vm, 0), vm.socket());
            let storm = || {
                let mut storm = hartbreak(&["inject", "local-software", "--qmp", &socket]);
                Process::spawn(storm.args(["--count", "1000000", "--rate", "200"]))
            };
            assert_eq!(allowed(thread), "0-1");
            let events = storm();
            eventually("the hart is pinned", || allowed(thread).len() == 1);
            drop(events);
            eventually("the hart is free", || allowed(thread) == "0-1");

            for cpu in ["0", "1"] {
                on_host(&format!("taskset -pc {cpu} {thread}"));
                let mut storm = ["inject", "local-software", "--wait", "--count", "100"].to_vec();
                storm.extend(["--timeout", "170"]);
                vm.cli(&storm).success();
                assert_eq!(allowed(thread), cpu);
            }
        }

        #[test]
        fn a_write_by_gdb_pins_the_hart_until_the_guest_has_run() {
            let mut vm = Vm::start(&["--cmdline", "idle", "--gdb", "gdb"]);
            vm.wait_for("idle: ready");
            let thread = hart_thread(&mut vm, 0).to_string();
            let mut strace = std::process::Command::new("strace");
            let calls = "trace=sched_setaffinity";
            let mut strace = Process::spawn(strace.args(["-e", calls, "-p", &thread]));
            strace.wait_for_stderr("attached");
            let mut gdb = UnixStream::connect(vm.path("gdb")).unwrap();
            // Sets `stval`, and continues.
            for packet in ["P48=0100000000000000", "vCont;c"] {
                let sum = packet.bytes().fold(0, u8::wrapping_add);
                write!(gdb, "${packet}#{sum:02x}").unwrap();
            }
            let pinned = strace.wait_for_stderr("sched_setaffinity");
            assert!(pinned.contains("[0]") || pinned.contains("[1]"), "{pinned}");
            strace.wait_for_stderr("[0 1]");
        }
    }
}
