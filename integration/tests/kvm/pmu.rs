//! Saving a guest that has KVM's own PMU, which shows no state.

use integration::linux::{Guest, Shell};
use integration::{Vm, temp_dir};

/// What `perf stat` counts for a fixed loop on a hart.
fn instructions(vm: &mut Vm, hart: usize) -> f64 {
    let work = "/bin/busybox sh -c 'i=0; while [ $i -lt 500 ]; do i=$((i + 1)); done'";
    let report = vm.sh(&format!(
        "taskset -c {hart} /usr/bin/perf stat -x, -e instructions {work}"
    ));
    let count = report
        .split(',')
        .next()
        .and_then(|count| count.parse().ok());
    count.unwrap_or_else(|| panic!("no count in {report}"))
}

fn perf_counts_after_a_restore() {
    let (guest, dir) = (
        Guest::with_programs(&[], &["/usr/bin/perf"], ""),
        temp_dir(),
    );
    let path = dir.path().join("vm.snap").display().to_string();
    let mut vm = guest.start("", &["--cpus", "2"]);
    vm.ready();
    let before = instructions(&mut vm, 1);
    assert!(before > 1e6, "{before}");

    vm.sh("mkfifo /tmp/fifo; /usr/bin/perf stat -a -o /dev/null -e cycles /bin/busybox cat /tmp/fifo & exec 3> /tmp/fifo");
    vm.cli(&["snapshot", &path])
        .failure(&["is using a counter"]);
    vm.sh("exec 3>&-; wait");

    // The second snapshot has to know what the first was told.
    for _ in 0..2 {
        vm.cli(&["snapshot", &path, "--force", "--then", "quit"])
            .success();
        vm.wait().success();
        vm = Vm::start(&["--restore", &path]);
    }
    for hart in [0, 1] {
        let after = instructions(&mut vm, hart);
        assert!(
            (0.8..1.25).contains(&(after / before)),
            "{before}, then {after}"
        );
    }
    assert_eq!(vm.sh("dmesg | grep -i 'counter idx\\|oops'; true"), "");
}

mod counted {
    mod bridged {
        mod on_server {
            use integration::{Vm, files};

            #[test]
            fn perf_counts_after_a_restore() {
                crate::pmu::perf_counts_after_a_restore();
            }

            #[test]
            fn a_guest_with_default_options_is_swept() {
                let mut vm = Vm::start(&["--kernel", &files::guest("windows"), "--memory", "32M"]);
                vm.wait_for("ready");
                let sweep = [
                    "inject",
                    "local-software",
                    "--sweep",
                    "sound",
                    "--timeout=250ms",
                ];
                assert!(vm.cli(&sweep).success().stdout.contains("survived"));
            }

            mod long {
                mod on_both_kernels {
                    mod with_both_guests {
                        #[test]
                        fn perf_counts_after_a_restore() {
                            crate::pmu::perf_counts_after_a_restore();
                        }
                    }
                }
            }
        }
    }
}
