//! A hard-lockup watchdog, like Linux's on perf events.
//!
//! A counter's overflow visits each hart by SSE. If a hart that is not resting takes no timer
//! interrupt over several visits, it has interrupts off for good, and it reports itself. Counting
//! visits, not time, spares a hart that the host has merely not run.

use core::sync::atomic::AtomicU64;
use core::time::Duration;

use vsbi::abi::SbiResult;

use super::print_backtrace;
use crate::console::{Console, println};
use crate::hart::{self, Hart};
use crate::percpu::{hart_read, hart_write, per_cpu};
use crate::perf::{Plan, Route, Sampler};
use crate::time;
use crate::trap::Frame;

const STRIKES_FOR_LOCKUP: u64 = 10;

per_cpu! {
    static LAST_HEARTBEAT: AtomicU64 = AtomicU64::new(0);
    static STRIKES: AtomicU64 = AtomicU64::new(0);
}

pub struct Watchdog {
    _sampler: Sampler,
}

impl Watchdog {
    /// `then` runs in the handler on the locked-up hart, after the report, once for each lockup.
    pub fn start(threshold: Duration, then: fn(&Frame)) -> SbiResult<Self> {
        let plan = Plan {
            route: Route::Overflow,
            rate: (STRIKES_FOR_LOCKUP * 1000 / threshold.as_millis().max(1) as u64).max(1),
            hart: None,
        };
        let _sampler = Sampler::start(plan, move |frame| {
            if strikes() == STRIKES_FOR_LOCKUP {
                let _console = Console::hold();
                println!("watchdog: hard lockup on {}", Hart::this());
                print_backtrace(frame);
                then(frame);
            }
        })?;
        Ok(Self { _sampler })
    }
}

fn strikes() -> u64 {
    let alive = time::heartbeat() != hart_read!(LAST_HEARTBEAT) || hart::is_resting();
    let strikes = if alive { 0 } else { hart_read!(STRIKES) + 1 };
    hart_write!(LAST_HEARTBEAT, time::heartbeat());
    hart_write!(STRIKES, strikes);
    strikes
}
