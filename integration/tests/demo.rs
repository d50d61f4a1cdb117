//! The README's first command.
#![cfg(target_arch = "riscv64")]

mod outside {
    use integration::{Process, outside};

    #[test]
    fn the_demo_finds_the_hung_hart_and_shows_both_profiles() {
        let mut demo = Process::spawn(&mut outside::xtask(&["demo"]));
        for line in [
            "hart 3 is stuck",
            "local-software on hart 3: completed",
            "backtrace of hart 3, interrupts off",
            "wait_for_device",
            "demo: done",
        ] {
            demo.wait_for(line);
        }
        demo.wait().success();
    }
}
