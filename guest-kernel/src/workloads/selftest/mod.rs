//! The kernel's own tests.

mod clients;
mod events;
mod linux;
mod percpu;
mod tasks;

use alloc::string::String;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use vsbi::abi::sse::EventId;

use super::{Failure, Options, Result, ensure, require_sse};
use crate::console::println;
use crate::hart::Hart;
use crate::sched;
use crate::sse::{self, Event, Interrupted};

/// What a test needs of the machine.
#[derive(Clone, Copy)]
enum Needs {
    Nothing,
    TwoHarts,
    Overflows,
    Extensions(u8),
}

impl Needs {
    fn lack(self) -> Option<&'static str> {
        match self {
            Self::TwoHarts if Hart::all().count() < 2 => Some("a second hart"),
            Self::Overflows if sse::state(EventId::PMU_OVERFLOW).is_err() => {
                Some("the overflow event")
            }
            Self::Extensions(bits) if !crate::percpu::isa::has(bits) => Some("that extension"),
            _ => None,
        }
    }
}

struct Test(&'static str, Needs, fn() -> Result);

/// How often `linux` injects each event on each hart.
static INJECTIONS: AtomicUsize = AtomicUsize::new(0);

pub fn run(options: &Options) -> Result {
    require_sse()?;
    let injections = options.number("injections", u32::MAX.into())?;
    INJECTIONS.store(injections.unwrap_or(1000) as usize, Relaxed);
    let only = options.text("only").unwrap_or_default();
    let groups = [
        percpu::TESTS,
        tasks::TESTS,
        events::TESTS,
        linux::TESTS,
        clients::TESTS,
    ];
    let mut chosen = groups
        .into_iter()
        .flatten()
        .filter(|test| test.0.contains(only))
        .peekable();
    ensure!(
        chosen.peek().is_some(),
        "no test has `{}` in its name",
        only.escape_debug()
    );

    let (mut passed, mut failed) = (0, 0);
    for Test(name, needs, test) in chosen {
        if let Some(lack) = needs.lack() {
            println!("not run  {name}: this machine lacks {lack}");
        } else if let Err(Failure(why)) = test() {
            println!("FAILED   {name}: {why}");
            failed += 1;
        } else {
            println!("ok       {name}");
            passed += 1;
        }
    }
    println!("{passed} passed, {failed} failed");
    // That line is the last word.
    if failed == 0 {
        Ok(())
    } else {
        Err(Failure(String::new()))
    }
}

/// Fails the test unless the two are equal.
macro_rules! expect_eq {
    ($found:expr, $expected:expr) => {
        $crate::workloads::selftest::compare(&$found, &$expected)?
    };
}
use expect_eq;

#[track_caller]
fn compare<T: PartialEq + core::fmt::Debug>(found: &T, expected: &T) -> Result {
    let line = core::panic::Location::caller().line();
    ensure!(
        found == expected,
        "line {line}: {found:x?} is not {expected:x?}"
    );
    Ok(())
}

/// Long enough for an emulated machine on a busy host.
const PATIENCE: Duration = Duration::from_secs(60);

fn eventually(what: &str, mut done: impl FnMut() -> bool) -> Result {
    ensure!(
        sched::poll(PATIENCE, &mut done as &mut dyn FnMut() -> bool),
        "gave up waiting for {what}"
    );
    Ok(())
}

/// Registers and enables an event.
fn handle(
    id: EventId,
    priority: u32,
    handler: impl Fn(&mut Interrupted) + Send + Sync + 'static,
) -> Result<Event> {
    let event = Event::register(id, priority, handler)?;
    event.enable()?;
    Ok(event)
}

/// Runs the local software event's handler on this hart, before this returns.
fn interrupt_self() -> Result {
    Ok(sse::inject(EventId::LOCAL_SOFTWARE, Hart::this())?)
}
