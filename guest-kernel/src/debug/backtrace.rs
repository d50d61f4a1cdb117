//! Backtraces of harts that may have interrupts off.

use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use vsbi::abi::SbiResult;
use vsbi::abi::sse::EventId;

use super::{CallChain, Symbol};
use crate::console::{Console, println};
use crate::hart::{Hart, Topology};
use crate::percpu::per_cpu;
use crate::sched;
use crate::sse::{self, Event};
use crate::trap::Frame;

pub fn print_chain(chain: CallChain) {
    for (depth, pc) in chain.enumerate() {
        println!("  #{depth} {}", Symbol(pc));
    }
}

/// Prints where this hart was interrupted.
pub fn print_backtrace(frame: &Frame) {
    let state = match (frame.in_user_mode(), frame.interrupts_were_on()) {
        (true, _) => "in user mode",
        (false, true) => "interrupts on",
        (false, false) => "interrupts off",
    };
    let _console = Console::hold();
    println!("backtrace of {}, {state}:", Hart::this());
    print_chain(CallChain::of(frame));
}

per_cpu! {
    static ANSWERS: AtomicU64 = AtomicU64::new(0);
}

/// While it lives, a hart that gets the local software event prints its backtrace, whether the
/// guest injected the event or the host did.
pub struct Backtracer {
    _event: Event,
}

impl Backtracer {
    /// `then` runs in the handler, after the printing.
    pub fn install(then: fn(&Frame)) -> SbiResult<Self> {
        let _event = Event::register(EventId::LOCAL_SOFTWARE, 0, move |interrupted| {
            print_backtrace(interrupted.frame());
            then(interrupted.frame());
            ANSWERS.this_cpu().add(1);
        })?;
        _event.enable()?;
        Ok(Self { _event })
    }

    /// Has every online hart print its backtrace. Returns the harts that did not answer in time.
    pub fn all_harts(&self, patience: Duration) -> Vec<Hart> {
        let _topology = Topology::lock();
        let mut silent: Vec<_> = Hart::online().collect();
        silent.retain(|&hart| !ask(hart, patience));
        silent
    }
}

#[inline(never)]
fn ask(hart: Hart, patience: Duration) -> bool {
    let answers = ANSWERS.on(hart);
    let before = answers.load(Relaxed);
    sse::inject(EventId::LOCAL_SOFTWARE, hart).is_ok()
        && sched::poll(patience, || answers.load(Relaxed) != before)
}
