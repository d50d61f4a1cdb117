//! The kernel's own tests, on every kind of machine.

use integration::{Outcome, run};

use crate::{assert_says, boot, boot_on_firmware, number_before};

/// Asserts that all tests passed, and that only those with one of `excused` in their name did not run.
#[track_caller]
fn assert_passed(outcome: Outcome, excused: &[&str]) -> Outcome {
    let outcome = outcome.success();
    let lines = || outcome.stdout.lines().map(str::trim_end);
    let passed = lines().filter(|line| line.starts_with("ok ")).count();
    let summary = format!("{passed} passed, 0 failed");
    assert_eq!(lines().next_back(), Some(summary.as_str()), "{outcome}");
    assert!(passed > 0, "{outcome}");
    for line in lines().filter(|line| line.starts_with("not run")) {
        assert!(excused.iter().any(|word| line.contains(word)), "{line}");
    }
    outcome
}

/// Only the rich profile has these.
const ATOMICS: &str = "percpu/za";

/// The profiles differ in timers and interrupt controllers. The injections are the same on both.
#[test]
fn passes_on_two_harts() {
    assert_passed(boot(2, "selftest injections=40"), &[ATOMICS]);
}

mod on_server {
    use super::*;

    #[test]
    fn linuxs_cases_pass_at_full_size() {
        let outcome = assert_passed(boot(2, "selftest only=linux/"), &[]);
        assert_eq!(number_before(" passed", &outcome.stdout), 9.0);
    }

    #[test]
    fn passes_on_five_harts_in_32_mib() {
        let workload = "selftest injections=4";
        let outcome = run(&["--cpus", "5", "--memory", "32M", "--cmdline", workload]);
        assert_passed(outcome, &[ATOMICS]);
    }

    mod counted {
        use super::*;

        #[test]
        fn passes_on_one_hart() {
            let outcome = boot(1, "selftest injections=4");
            assert_passed(outcome, &[ATOMICS, "lacks a second hart"]);
        }
    }

    /// With real counters behind the overflow event.
    mod as_root {
        use super::*;

        #[test]
        fn the_profiler_passes() {
            let outcome = assert_passed(boot(2, "selftest only=profiler/"), &[]);
            assert!(!outcome.stderr.contains("estimate"), "{outcome}");
        }
    }
}

mod bridged {
    use super::*;

    #[test]
    fn passes_by_the_standard_id() {
        assert_passed(
            boot(2, "selftest injections=40 transport=standard"),
            &[ATOMICS],
        );
    }
}

mod on_rich {
    use super::*;

    #[test]
    fn zabha_zacas_and_their_fallbacks_all_run() {
        let outcome = assert_passed(boot(2, "selftest only=percpu/"), &[]);
        assert_says(&outcome, &["percpu/fallbacks", "percpu/zabha-with-zacas"]);
    }
}

mod outside {
    use super::*;

    #[test]
    fn passes_on_opensbi() {
        let outcome = boot_on_firmware("--profile rich --cpus 3", "selftest");
        assert_says(&assert_passed(outcome, &[]), &["linux/stress-ten"]);
    }

    /// The guest then tries a Zabha instruction, and must get over its trap.
    #[test]
    fn zacas_alone_is_not_taken_for_zabha() {
        let machine = "--cpus 2 -- -cpu rv64,zacas=true";
        let outcome = boot_on_firmware(machine, "selftest only=percpu/");
        let outcome = assert_passed(outcome, &["percpu/zabha"]);
        assert_says(&outcome, &["not run  percpu/zabha:"]);
    }

    #[test]
    fn passes_on_opensbi_without_sstc_aia_or_overflows() {
        let outcome = boot_on_firmware("--profile plain --cpus 2", "selftest");
        assert_passed(outcome, &[ATOMICS, "lacks the overflow event"]);
    }
}

mod on_every_profile {
    mod long {
        use super::super::*;

        #[test]
        fn passes_on_eight_harts() {
            assert_passed(boot(8, "selftest"), &[ATOMICS]);
        }
    }
}
