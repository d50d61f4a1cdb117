//! Checks SSE and the PMU against the SBI specification and against what guests rely on in practice.
//! It needs three harts, prints `ok GROUP::CHECK` for each check, and panics at the first failure.
//!
//! `group=NAME` runs one group. `portable=1` leaves out the checks marked `ours`, which cover what
//! Hartbreak does differently from OpenSBI; the rest must pass there too, which tests the checks.

#![no_std]
#![no_main]

/// Lists a group's checks, as `CHECKS`.
macro_rules! checks {
    (portable: $($portable:ident),*; ours: $($ours:ident),* $(,)?) => {
        pub const CHECKS: &[crate::Check] = &[
            $(crate::Check { name: stringify!($portable), run: $portable, portable: true },)*
            $(crate::Check { name: stringify!($ours), run: $ours, portable: false },)*
        ];
    };
}

mod attributes;
mod calls;
mod context;
mod counters;
mod harts;
mod log;
mod overflow;
mod priorities;

use test_guests::sse::{self, Attribute, EventId, status};
use test_guests::{boot, hart, println};

test_guests::main!(main);

const HARTS: u64 = 3;
const LOCAL: EventId = EventId::LOCAL_SOFTWARE;
const GLOBAL: EventId = EventId::GLOBAL_SOFTWARE;

/// It starts with every event unused and every hart idle and unmasked, and must leave nothing
/// pending or running.
pub struct Check {
    name: &'static str,
    run: fn(),
    portable: bool,
}

const GROUPS: [(&str, &[Check]); 7] = [
    ("calls", calls::CHECKS),
    ("attributes", attributes::CHECKS),
    ("context", context::CHECKS),
    ("priorities", priorities::CHECKS),
    ("harts", harts::CHECKS),
    ("counters", counters::CHECKS),
    ("overflow", overflow::CHECKS),
];

fn main() {
    assert!(test_guests::sbi::offered(sse::extension()));
    (1..HARTS).for_each(hart::start);
    for each in 0..HARTS {
        assert_eq!(hart::on(each, sse::unmask), Ok(()), "harts boot masked");
    }
    let portable_only = boot::number("portable", 0) != 0;
    let wanted = |(group, _): &(&str, _)| boot::option("group").is_none_or(|name| name == *group);
    for (group, checks) in GROUPS.into_iter().filter(wanted) {
        for check in checks {
            if check.portable || !portable_only {
                (check.run)();
                (0..HARTS).for_each(|each| hart::on(each, tidy));
                log::expect(&[]);
                println!("ok {group}::{}", check.name);
            }
        }
    }
}

/// The events that this implementation offers.
fn events() -> impl Iterator<Item = EventId> {
    let offered = |&event: &_| sse::read::<1>(event, Attribute::Status).is_ok();
    sse::EVENTS.into_iter().filter(offered)
}

fn tidy() {
    for event in sse::EVENTS {
        let Ok(attributes) = sse::read::<3>(event, Attribute::Status) else {
            continue;
        };
        if attributes != [status::INJECTABLE, 0, 0] {
            let _ = sse::disable(event);
            let _ = sse::unregister(event);
            sse::write(event, Attribute::Priority, [0, 0]).unwrap();
            let left = sse::get(event, Attribute::Status);
            assert_eq!(left, status::INJECTABLE, "{event} was left busy");
        }
    }
}
