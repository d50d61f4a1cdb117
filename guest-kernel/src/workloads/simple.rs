//! The workloads that fit on a few lines.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use vsbi::abi::sse::EventId;
use vsbi::abi::{ALIAS_BIT, SbiResult};

use super::{Options, Result, ensure, require_sse, sleep_for_ever};
use crate::boot::machine;
use crate::console::println;
use crate::debug::Backtracer;
use crate::hart::Hart;
use crate::percpu::isa;
use crate::sse::{self, Event};
use crate::{perf, sched};

/// Shows what the machine offers, and sends each hart an event.
pub fn hello(_: &Options) -> Result {
    for (name, id) in [
        ("SSE", sse::transport()),
        ("PMU", perf::pmu_extension().map(|id| id as u64)),
    ] {
        match id {
            Some(id) if id & ALIAS_BIT != 0 => println!("{name}: by its alias, {id:#x}"),
            Some(id) => println!("{name}: by its standard ID, {id:#x}"),
            None => println!("{name}: not offered"),
        }
    }
    let events = sse::offered().filter_map(EventId::name);
    println!("Events:{}", list(events));
    let atomics = isa::NAMES.iter().filter(|(bit, _)| isa::has(*bit));
    let sstc = machine().sstc.then_some("sstc");
    println!(
        "Optional extensions in use:{}",
        list(atomics.map(|(_, name)| *name).chain(sstc))
    );

    if sse::transport().is_some() {
        println!("Asking each hart where it is, by an event:");
        let silent = Backtracer::install(|_| ())?.all_harts(Duration::from_secs(60));
        ensure!(silent.is_empty(), "no answer from {silent:?}");
    }
    println!("For more, set the command line to selftest, idle, demo or stress.");
    println!("Powering off.");
    Ok(())
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let list: String = names.flat_map(|name| [" ", name]).collect();
    if list.is_empty() {
        " none".into()
    } else {
        list
    }
}

/// Registers and enables these events, each less urgent than the one before.
pub fn listen(ids: impl Iterator<Item = EventId>, handler: fn(EventId)) -> SbiResult<Vec<Event>> {
    let listen = |(id, priority)| {
        let event = Event::register(id, priority, move |_| handler(id))?;
        event.enable().map(|()| event)
    };
    ids.zip(0..).map(listen).collect()
}

/// Prints a line for each event unless `quiet`, and otherwise leaves every hart in `wfi` with no
/// timer set.
pub fn idle(options: &Options) -> Result {
    require_sse()?;
    let handler: fn(EventId) = if options.flag("quiet")? {
        crate::ras::handle
    } else {
        |id| {
            println!("event {id} on {}", Hart::this());
            crate::ras::handle(id);
        }
    };
    let _events = listen(sse::offered(), handler)?;
    println!("idle: ready");
    sleep_for_ever()
}

/// Fails on purpose: in a task, or by blocking in a handler.
pub fn panic(options: &Options) -> Result {
    if options.flag("handler")? {
        require_sse()?;
        let id = EventId::LOCAL_SOFTWARE;
        let _event = listen([id].into_iter(), |_| sched::sleep(Duration::from_secs(1)))?;
        sse::inject(id, Hart::this())?;
    }
    panic!("the command line asked for it");
}
