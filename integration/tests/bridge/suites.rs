//! Other projects' suites, when they are given. docs/bridge.md says how to build them.

use integration::{files, run, temp_dir};

/// kvm-unit-tests reads its settings from the initrd. These, in microseconds, allow for emulation.
const SETTINGS: &str =
    "SSE_EVENT_COMPLETE_TIMEOUT=2000000\nSBI_TIMER_MARGIN=2000000\nSBI_IPI_TIMEOUT=2000000\n";

fn kvm_unit_tests() {
    let (kernel, dir) = (files::sbi_flat(), temp_dir());
    let settings = dir.path().join("settings");
    std::fs::write(&settings, SETTINGS).unwrap();
    let outcome = run(&[
        "--cpus",
        "4",
        "--kernel",
        &kernel,
        "--initrd",
        settings.to_str().unwrap(),
    ]);
    let lines = |start: &str| {
        Vec::from_iter(
            outcome
                .stdout
                .lines()
                .filter(|line| line.starts_with(start)),
        )
    };
    assert_eq!(lines("FAIL"), [""; 0]);
    assert!(
        lines("SKIP: sbi: sse")
            .iter()
            .all(|line| line.contains("double_trap")),
        "{outcome}"
    );
    let passed = lines("PASS: sbi: sse").len();
    println!("{passed} SSE checks passed; {:?}", lines("SUMMARY"));
    assert!(passed >= 1383, "{outcome}");
    outcome.success();
}

mod on_server {
    /// Found by kexec in Linux with the SSE series.
    #[test]
    fn a_guest_that_turns_paging_off_traps_to_its_physical_vector() {
        let guest = integration::files::guest("bridge");
        integration::run(&["--kernel", &guest, "--cmdline", "work=kexec"]).success();
    }

    mod on_both_kernels {
        mod bridged {
            #[test]
            fn kvm_unit_tests() {
                crate::suites::kvm_unit_tests();
            }
        }
    }
}
