//! Debian's kernel, which knows nothing of SSE.

mod on_server {
    use integration::eventually;
    use integration::linux::Shell;

    use crate::assert_in_order;
    use crate::backtraces::backtrace_with;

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
        let mut folded = String::new();
        let has = |folded: &str, functions: &[&str]| {
            let mut stacks = folded.lines().map(|stack| stack.split([';', ' ']));
            stacks.any(|mut frames| {
                functions
                    .iter()
                    .all(|&name| frames.any(|frame| frame == name))
            })
        };
        let call = [
            "[user]",
            "handle_exception",
            "do_trap_ecall_u",
            "vfs_read",
            "get_random_bytes_user",
        ];
        let tick = [
            &call[..],
            &[
                "handle_exception",
                "do_irq",
                "call_on_irq_stack",
                "riscv_timer_interrupt",
            ],
        ]
        .concat();
        eventually(
            "a sample falls in a tick that interrupted a system call",
            || {
                let profile = [
                    "profile",
                    "--rate",
                    "499",
                    "--duration",
                    "2s",
                    "-o",
                    "folded",
                ];
                let table = vm.cli(&[&profile[..], &symbols].concat()).success();
                assert!(
                    table.stderr.is_empty() && table.stdout.contains("100.0% stopped"),
                    "{}",
                    table.stdout
                );
                assert!(
                    crate::share(&table.stdout, "chacha_permute") > 10.0,
                    "{}",
                    table.stdout
                );
                folded = std::fs::read_to_string(vm.path("folded")).unwrap();
                has(&folded, &tick)
            },
        );
        assert!(
            has(
                &folded,
                &[&call[..], &["chacha_block_generic", "chacha_permute"]].concat()
            ),
            "{folded}"
        );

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
