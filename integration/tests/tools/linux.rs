//! Debian's kernel, which knows nothing of SSE.

use integration::eventually;
use integration::linux::Shell;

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

mod on_server {
    /// By the wall clock, a slow machine's ticks would crowd out the work.
    mod counted {
        use super::super::*;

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
                    folded = std::fs::read_to_string(vm.path("folded")).unwrap();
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
