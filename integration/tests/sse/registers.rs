//! Events fired from another hart at a guest that checks all its registers.

use crate::{TRANSPORTS, start_guest};

const ACTIVITIES: [&str; 7] = [
    "Supervisor",
    "User",
    "Wfi",
    "Device",
    "KvmCall",
    "SseCall",
    "SelfInject",
];

#[test]
fn ten_thousand_events_corrupt_nothing() {
    for transport in TRANSPORTS {
        let mut vm = start_guest("registers", 2, transport, "events=10000");
        // On a busy machine the whole run outlasts the patience of a single wait.
        for thousands in 1..=10 {
            vm.wait_for(&format!("fired {thousands}000"));
        }
        let outcome = vm.wait().success();
        print!("{}", outcome.stdout);
        assert_eq!(outcome.figure("handled"), 10_000.0);
        for activity in ACTIVITIES {
            assert!(
                outcome.figure(activity) > 0.0,
                "no event landed in {activity}"
            );
        }
    }
}
