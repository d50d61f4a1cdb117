//! The profiler, held against a loop whose true profile is known.

use integration::Outcome;

use crate::{boot, number_before};

/// In 3,300 samples of this loop a share's standard deviation is under half a point.
const WORKLOAD: &str = "profile rate=2999 ms=1100";

#[track_caller]
fn assert_true_profile(outcome: &Outcome) {
    let near = |label, truth: f64, margin: f64| {
        let found = number_before(label, &outcome.stdout);
        assert!((found - truth).abs() <= margin, "{label}\n{outcome}");
    };
    near("% by timer", 0.0, 0.0);
    near("% by SSE", 90.0, 5.0);
    near("%  workloads::shares::masked_60", 60.0, 3.0);
    near("%  workloads::shares::masked_30", 30.0, 3.0);
    // The SSE column is the last.
    let due = number_before(" due", &outcome.stdout);
    near(" samples of", due, 0.03 * due);
    near(" lost", 0.0, 0.0);
    let blamed = outcome
        .stdout
        .lines()
        .find(|line| line.contains('%') && line.starts_with(' '));
    assert!(blamed.unwrap().contains("irq_unmask"), "{outcome}");
}

mod counted {
    use super::*;

    #[test]
    fn sse_sees_where_interrupts_are_off_and_the_timer_does_not() {
        assert_true_profile(&boot(1, WORKLOAD).success());
    }

    mod on_server {
        mod as_root {
            use super::super::*;

            #[test]
            fn so_it_does_with_real_counters() {
                let outcome = boot(1, WORKLOAD).success();
                assert!(!outcome.stderr.contains("estimate"), "{outcome}");
                assert_true_profile(&outcome);
            }
        }
    }
}

mod outside {
    use super::*;

    #[test]
    fn so_it_does_on_opensbi() {
        assert_true_profile(&crate::boot_on_firmware("--counted", WORKLOAD).success());
    }
}
