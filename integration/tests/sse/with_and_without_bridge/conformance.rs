//! The conformance guest, a group of checks at a time. The checks are in guests/src/bin/conformance.

use integration::Outcome;

use crate::run_guest;

const TIMER_NOTICE: &str = "timer's estimate";

fn passes(group: &str, options: &str) -> Vec<Outcome> {
    let outcomes = run_guest("conformance", 3, &format!("group={group} {options}"));
    for outcome in &outcomes {
        assert!(outcome.stdout.starts_with(&format!("ok {group}::")));
    }
    outcomes
}

/// The notice comes once, however many counters the guest uses, and only with the timer.
fn passes_with(group: &str, source: &str) {
    for outcome in passes(group, &format!("source={source}")) {
        let notices = outcome.stderr.matches(TIMER_NOTICE).count();
        assert_eq!(
            notices,
            usize::from(source == "timer"),
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn calls() {
    for outcome in passes("calls", "") {
        assert_eq!(outcome.stderr, "", "no counter was used");
    }
}

#[test]
fn attributes() {
    passes("attributes", "");
}

#[test]
fn context() {
    passes("context", "");
}

#[test]
fn priorities() {
    passes("priorities", "");
}

#[test]
fn harts() {
    passes("harts", "");
}

#[test]
fn counters_by_timer() {
    passes_with("counters", "timer");
}

#[test]
fn overflow_by_timer() {
    passes_with("overflow", "timer");
}

mod on_server {
    mod as_root {
        use super::super::passes_with;

        #[test]
        fn counters_by_perf() {
            passes_with("counters", "perf");
        }

        #[test]
        fn overflow_by_perf() {
            passes_with("overflow", "perf");
        }
    }
}
