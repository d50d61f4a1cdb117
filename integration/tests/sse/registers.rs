//! Events fired from another hart at a guest that checks all its registers.

use integration::place::transports;

use crate::start_guest;

const ACTIVITIES: [&str; 7] = [
    "Supervisor",
    "User",
    "Wfi",
    "Device",
    "KvmCall",
    "SseCall",
    "SelfInject",
];

fn corrupt_nothing(thousands: u32) {
    for transport in transports() {
        let mut vm = start_guest("registers", 2, transport, &format!("events={thousands}000"));
        // On a busy machine the whole run outlasts the patience of a single wait.
        for done in 1..=thousands {
            vm.wait_for(&format!("fired {done}000"));
        }
        let outcome = vm.wait().success();
        print!("{}", outcome.stdout);
        assert_eq!(outcome.figure("handled"), f64::from(thousands * 1000));
        for activity in ACTIVITIES {
            assert!(
                outcome.figure(activity) > 0.0,
                "no event landed in {activity}"
            );
        }
    }
}

mod on_server {
    #[test]
    fn ten_thousand_events_corrupt_nothing() {
        super::corrupt_nothing(10);
    }
}

mod on_plain {
    #[test]
    fn events_corrupt_nothing() {
        super::corrupt_nothing(if integration::place::long() { 50 } else { 2 });
    }
}

mod bridged {
    #[test]
    fn events_corrupt_nothing() {
        super::corrupt_nothing(if integration::place::long() { 50 } else { 1 });
    }
}
