//! Debian's kernel, which knows nothing of SSE.

use std::fs;

use integration::linux::{Guest, Shell};
use integration::{Vm, eventually};

use crate::backtraces::backtrace_with;
use crate::{assert_in_order, share};

/// Whether some folded stack has these functions, in this order.
fn has_stack(folded: &str, functions: &str) -> bool {
    let mut stacks = folded.lines().map(|stack| stack.split([';', ' ']));
    stacks.any(|mut frames| {
        functions
            .split(' ')
            .all(|name| frames.any(|frame| frame == name))
    })
}

/// Profiles a guest that reads its disk, and checks the names in the two drivers, which are modules.
fn expect_names_in_modules(vm: &mut Vm, symbols: &str) {
    vm.sh("{ while :; do dd if=/dev/vda of=/dev/null bs=4k iflag=direct status=none; done & }");
    // A third of the 1,000 samples find the hart in `vm_notify`, whose exit serves the request.
    let profile = ["profile", "--rate=4903", "--duration=200ms", "-o", "folded"];
    let table = vm.cli(&[&profile[..], &["--symbols", symbols]].concat());
    assert_eq!(table.success().stderr, "");
    let folded = fs::read_to_string(vm.path("folded")).unwrap();
    let request = "blkdev_read_iter virtio_queue_rq vm_notify";
    assert!(has_stack(&folded, request), "{folded}");
}

mod on_server {
    /// By the wall clock, a slow machine's ticks would crowd out the work.
    mod counted {
        use super::super::*;

        mod long {
            mod debug_info {
                use integration::files;
                use integration::linux::DISK;

                use super::super::*;

                #[test]
                fn debians_vmlinux_names_modules_and_no_user_code() {
                    let (guest, vmlinux) = (Guest::new(DISK, ""), files::vmlinux());
                    let mut vm = guest.start("", &["--disk", &guest.blank_disk("disk", 16)]);
                    vm.ready();
                    vm.sh("{ while :; do :; done & }");
                    let text = backtrace_with(&mut vm, &["--symbols", &vmlinux], &["user mode"]);
                    assert!(text.contains("[user]") && !text.contains("+0x"), "{text}");
                    vm.sh("kill $!");
                    expect_names_in_modules(&mut vm, &vmlinux);
                }
            }
        }

        #[test]
        fn a_kallsyms_of_another_boot_gives_true_names_and_one_of_another_build_none() {
            let (_guest, first, kallsyms) = crate::debian::with_kallsyms("1");
            drop(first);
            let saved = fs::read_to_string(&kallsyms).unwrap();
            let address = |line: &str| u64::from_str_radix(&line[..16], 16).unwrap();
            let find = |name| address(saved.lines().find(|line| line.contains(name)).unwrap());

            // The next boot loads its modules in another order.
            let next = Guest::new(&["dummy", "virtio_blk", "virtio_mmio"], "");
            let mut vm = next.start("", &["--disk", &next.blank_disk("disk", 16)]);
            vm.ready();
            let moved = address(&vm.sh("grep -w vm_notify /proc/kallsyms"));
            assert_ne!(moved, find(" vm_notify\t"));
            expect_names_in_modules(&mut vm, &kallsyms);

            // Had the function before `vfs_read` grown by a page, `stvec` would seem to fit.
            let grown = find(" vfs_read");
            let rebuilt = saved.lines().map(|line| {
                let shift = if address(line) >= grown { 4096 } else { 0 };
                format!("{:x}{}\n", address(line) + shift, &line[16..])
            });
            fs::write(vm.path("rebuilt"), String::from_iter(rebuilt)).unwrap();
            let wrong = vm.cli(&["backtrace", "--symbols", "rebuilt"]).success();
            let refused = wrong.stderr.contains("another build") && !wrong.stdout.contains("+0x");
            assert!(refused, "{wrong}");
        }

        #[test]
        fn debians_kernel_is_profiled_with_its_saved_kallsyms() {
            let (_guest, mut vm, kallsyms) = crate::debian::with_kallsyms("2");
            let bare = vm.cli(&["backtrace"]).success();
            assert!(bare.stderr.contains("--symbols") && bare.stdout.contains("#1  0xffffffff8"));

            let symbols = ["--symbols", &kallsyms];
            let idle = backtrace_with(&mut vm, &symbols, &["hart 0: idle", "hart 1: idle"]);
            assert_in_order(
                &idle,
                &[
                    "arch_cpu_idle+",
                    "do_idle+",
                    "start_kernel+",
                    "hart 1",
                    "smp_callin+",
                ],
            );

            // With one hart left, and that one nearly always in the kernel, ticks interrupt kernel code.
            vm.sh("echo 0 > /sys/devices/system/cpu/cpu1/online");
            vm.sh("{ dd if=/dev/urandom of=/dev/null bs=64k & }");
            backtrace_with(&mut vm, &symbols, &["chacha_permute", "hart 1: stopped"]);
            let (mut folded, call) = (
                String::new(),
                "[user] handle_exception do_trap_ecall_u vfs_read get_random_bytes_user",
            );
            let tick =
                format!("{call} handle_exception do_irq call_on_irq_stack riscv_timer_interrupt");
            // The rate is far from any simple multiple of the kernel's 250 Hz.
            let profile = ["profile", "--rate=4903", "--duration=400ms", "-o", "folded"];
            eventually(
                "a sample falls in a tick that interrupted a system call",
                || {
                    let table = vm.cli(&[&profile[..], &symbols].concat()).success();
                    assert!(
                        table.stderr.is_empty() && table.stdout.contains("100.0% stopped"),
                        "{table}"
                    );
                    assert!(share(&table.stdout, "chacha_permute") > 10.0, "{table}");
                    folded = fs::read_to_string(vm.path("folded")).unwrap();
                    has_stack(&folded, &tick)
                },
            );
            let work = format!("{call} chacha_block_generic chacha_permute");
            assert!(has_stack(&folded, &work), "{folded}");

            let reply = vm
                .cli(&["inject", "memory-error", "--address", "0x88000000"])
                .success();
            assert!(reply.stdout.contains("stays pending: unregistered"));
            assert_in_order(
                &vm.sh("cat /proc/iomem"),
                &["System RAM", "8ffff000-8fffffff : Reserved"],
            );
        }
    }
}
