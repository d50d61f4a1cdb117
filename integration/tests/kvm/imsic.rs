//! Before Linux 6.16, a hart with a hardware interrupt file misses an MSI if it wakes on another CPU.

mod on_server {
    mod on_both_kernels {
        #[test]
        fn an_msi_wakes_a_hart_wherever_it_sleeps() {
            let _load = crate::csr_writes::scheduler_load();
            let outcome = crate::firmware_guest("msi", &["--cpus", "4"]).wait();
            assert_eq!(outcome.success().stdout, "laps 500\n");
        }
    }
}
