//! Crashes inside a handler, starts afresh with no reset as a crash kernel would, and takes the
//! events over from its former self.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use sbi_spec::hsm::{EID_HSM, HART_STOP};
use vsbi::abi::sse::{EventId, State};
use vsbi::abi::{Error, takeover};

use super::simple::listen;
use super::{Options, Result, ensure, require_sse};
use crate::console::println;
use crate::hart::{Hart, Topology};
use crate::{boot, sbi, sched, sse};

const CRASH: EventId = EventId::LOCAL_LOW_RAS;
const OUTER: EventId = EventId::GLOBAL_SOFTWARE;
/// Stops the other harts, whatever they are doing.
const STOP: EventId = EventId::LOCAL_HIGH_RAS;

pub fn run(options: &Options) -> Result {
    require_sse()?;
    ensure!(
        sbi::first_offered(&[takeover::EID]).is_some(),
        "this workload needs Hartbreak's takeover extension"
    );
    match boot::has_restarted() {
        false => crash(),
        true => recover(options.flag("host")?),
    }
}

fn crash() -> Result {
    let _events = listen([STOP, CRASH, OUTER].into_iter(), |id| match id {
        OUTER => sse::inject(CRASH, Hart::this()).expect("an event nests"),
        CRASH => {
            println!("takeover: crashing inside the handlers of {OUTER} and {CRASH}");
            for other in Hart::all().filter(|&hart| hart != Hart::this()) {
                sse::inject(STOP, other).expect("a hart takes events");
                while !sbi::hart_is_stopped(other) {}
            }
            // SAFETY: every other hart has stopped.
            unsafe { boot::restart() }
        }
        // SAFETY: no addresses, and nothing that this hart owns is used again.
        _ => drop(unsafe { sbi::call(EID_HSM, HART_STOP, []) }),
    })?;
    sse::inject(OUTER, Hart::this())?;
    super::sleep_for_ever()
}

fn recover(by_host: bool) -> Result {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    let listen = |ids: &[EventId]| {
        listen(ids.iter().copied(), |id| {
            println!("event {id} on {}", Hart::this());
            HANDLED.fetch_add(usize::from(matches!(id, CRASH | OUTER)), Relaxed);
        })
    };

    let refusal = listen(&[OUTER]).err();
    ensure!(
        refusal == Some(Error::InvalidState),
        "registering {OUTER} again gave {refusal:?}"
    );
    println!(
        "takeover: {OUTER} is still {}, and registering it gives {}",
        sse::state(OUTER)?,
        Error::InvalidState
    );

    if by_host {
        println!("takeover: waiting for the host");
        sched::poll(Duration::MAX, || sse::state(OUTER) == Ok(State::Unused));
    } else {
        // SAFETY: no addresses, and this kernel has no event to lose.
        let abandoned =
            unsafe { sbi::call(takeover::EID as usize, takeover::TAKE_OVER as usize, []) }?;
        println!("takeover: {abandoned} handlers abandoned");
    }

    Topology::lock().on_each(sse::unmask);
    let _events = listen(&[EventId::GLOBAL_HIGH_RAS, CRASH, OUTER])?;
    Hart::all().try_for_each(|hart| sse::inject(CRASH, hart))?;
    sse::inject(OUTER, Hart::this())?;
    sched::poll(Duration::MAX, || {
        HANDLED.load(Relaxed) > Hart::all().count()
    });
    println!("takeover: passed");
    Ok(())
}
