//! Debian's kernels as guests, each on hosts of both versions.

use integration::Vm;
use integration::linux::{Guest, Shell};

/// `time` reads the `time` CSR from user mode.
fn check_clocks(vm: &mut Vm) {
    vm.sh("(for hart in 0 1 2; do taskset -c $hart time true || exit; done)");
}

fn clock_works_on_every_hart(args: &[&str]) {
    let guest = Guest::new(&[], "");
    let mut vm = guest.start("", &[&["--cpus", "3"], args].concat());
    vm.ready();
    check_clocks(&mut vm);
    for hart in [2, 0] {
        let online = format!("/sys/devices/system/cpu/cpu{hart}/online");
        vm.sh(&format!(
            "echo 0 > {online} && echo 1 > {online} && taskset -c {hart} time true"
        ));
    }
    check_clocks(&mut vm);
    vm.send("poweroff -f\n");
    assert_eq!(vm.wait().success().stderr, "");
}

mod counted {
    use super::clock_works_on_every_hart;

    mod on_linux7 {
        mod with_and_without_bridge {
            #[test]
            fn the_clock_works_with_no_sbi_pmu() {
                super::super::clock_works_on_every_hart(&["--disable-ext", "kvm-pmu"]);
            }
        }
    }

    mod on_both_kernels {
        mod with_both_guests {
            #[test]
            fn the_clock_works_on_every_hart() {
                super::super::clock_works_on_every_hart(&[]);
            }
        }

        mod on_plic {
            #[test]
            fn the_clock_works_on_every_hart() {
                super::super::clock_works_on_every_hart(&[]);
            }
        }
    }
}
