//! An emulator has no instruction cache, so all that can be checked is that the flush is asked for.

mod on_server {
    use std::fs;

    use integration::{Vm, files, temp_dir};

    use crate::traced;

    /// What happened, in order: `V` for a new VM, `F` for a flush and `R` for runs of the guest.
    fn steps(args: &[&str]) -> String {
        let (_, calls) = traced(&["-f", "-e", "trace=ioctl,riscv_flush_icache"], args);
        let marks = [
            (crate::KVM_CREATE_VM, 'V'),
            ("flush_icache(", 'F'),
            (crate::KVM_RUN, 'R'),
        ];
        let mark = |call: &str| marks.into_iter().find(|(text, _)| call.contains(text));
        let mut steps = Vec::from_iter(calls.lines().filter_map(mark).map(|(_, mark)| mark));
        steps.dedup();
        String::from_iter(steps)
    }

    #[test]
    fn a_flush_follows_each_load_of_a_kernel() {
        // Reboots once, by a mark that it leaves in RAM, and then powers off.
        let code: [u32; 8] = [
            0x0010_0297, // auipc t0, 0x100
            0x0010_0313, // li t1, 1
            0x0862_b52f, // amoswap.d a0, t1, (t0)
            0x0015_4513, // xori a0, a0, 1
            0x5352_58b7, // lui a7, 0x53525
            0x3548_8893, // addi a7, a7, 0x354
            0x0000_0593, // li a1, 0
            0x0000_0073, // ecall
        ];
        let dir = temp_dir();
        let kernel = dir.path().join("guest.bin").display().to_string();
        fs::write(&kernel, code.map(u32::to_le_bytes).concat()).unwrap();
        assert_eq!(steps(&["--kernel", &kernel]), "VFRVFR");
    }

    #[test]
    fn a_flush_follows_a_restore() {
        let kernel = files::guest("tiny");
        let mut vm = Vm::start(&["--kernel", &kernel, "--disable-ext", "pmu", "--paused"]);
        vm.cli(&["snapshot", "vm.snap"]).success();
        // With a writer at hand there is no lease, so RAM is copied out of the file.
        let _writer = fs::File::options().write(true).open(vm.path("vm.snap"));
        assert_eq!(steps(&["--restore", &vm.path("vm.snap")]), "VFR");
    }
}
