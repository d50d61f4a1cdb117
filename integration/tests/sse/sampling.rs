//! Overflow samples see code that runs with interrupts off, in its true share of the time.

use crate::run_guest;

fn samples_are_fair(by_timer: bool) {
    for outcome in run_guest("sampling", 1, "") {
        print!("{}", outcome.stdout);
        assert_eq!(outcome.stderr.contains("timer's estimate"), by_timer);
        let [due, taken, inside] = ["due", "taken", "inside"].map(|name| outcome.figure(name));
        assert!(due >= 500.0);
        assert!(
            (0.97..=1.1).contains(&(taken / due)),
            "{taken} of {due} samples arrived"
        );
        assert!(
            (0.85..=0.95).contains(&(inside / taken)),
            "{inside} of {taken} fell inside"
        );
    }
}

mod counted {
    #[test]
    fn by_timer() {
        super::samples_are_fair(true);
    }

    mod on_server {
        mod as_root {
            #[test]
            fn by_perf() {
                crate::sampling::samples_are_fair(false);
            }
        }
    }
}
