//! The state and the calls that guests have come to expect of OpenSBI.

mod on_both_kernels {
    use std::fs;

    use integration::{run, temp_dir};

    #[test]
    fn the_boot_hart_has_its_fp_unit_on_and_lets_user_mode_read_the_counters() {
        // Powers off with a failure unless `scounteren` is 7.
        let code: [u32; 7] = [
            0xf200_0053, // fmv.d.x f0, zero
            0x1060_25f3, // csrr a1, scounteren
            0xff95_8593, // addi a1, a1, -7
            0x00b0_35b3, // snez a1, a1
            0x5352_58b7, // lui a7, 0x53525
            0x3548_8893, // addi a7, a7, 0x354
            0x0000_0073, // ecall
        ];
        let dir = temp_dir();
        let kernel = dir.path().join("guest.bin");
        fs::write(&kernel, code.map(u32::to_le_bytes).concat()).unwrap();
        run(&["--kernel", kernel.to_str().unwrap()]).success();
    }

    mod bridged {
        use crate::firmware_guest;

        #[test]
        fn a_started_hart_finds_the_same() {
            let outcome = firmware_guest("start", &["--cpus", "2"]).wait().success();
            assert_eq!(outcome.stdout, "fs 1 scounteren 7\n".repeat(3));
        }

        #[test]
        fn the_legacy_calls_print_read_and_power_off() {
            for hidden in ["pmu", "sse"] {
                let mut vm = firmware_guest("legacy", &["--disable-ext", hidden]);
                vm.send("echo\nq");
                assert_eq!(vm.wait().success().stdout, "hello\necho\n");
            }
        }
    }
}

mod on_server {
    #[test]
    fn an_imsic_csr_with_no_imsic_is_an_illegal_instruction() {
        let mut vm = crate::firmware_guest("stopei", &["--disable-ext", "aia"]);
        assert_eq!(vm.wait().success().stdout, "cause 2\ndistance 0\n");
    }
}
