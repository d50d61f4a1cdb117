//! Work for the bridge, chosen by `work=`.
//!
//! - `calls`: every hart makes `calls=N` standard SSE calls, and checks each result.
//! - `absent`: checks, until it is ended, that there is no SSE. For another VMM's guest.
//! - `overflows`: takes overflows of KVM's own PMU as events.
//! - `further`: registers the event `event=N`, and waits for it.
//! - `kexec`: leaves its virtual addresses as Linux's kexec does.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use test_guests::pmu::{self, Counter};
use test_guests::sse::{self, Frame};
use test_guests::{boot, hart, println, sbi, time};
use vsbi::abi::Error;
use vsbi::abi::sse::{Attribute, EID, EventId, Function};

test_guests::main!(main);

/// By hart.
static HANDLED: [AtomicU64; 8] = [const { AtomicU64::new(0) }; _];
static FINISHED: AtomicU64 = AtomicU64::new(0);

fn main() {
    match boot::option("work") {
        Some("calls") => {
            (1..boot::harts()).for_each(|other| hart::start_at(other, calls_and_stop));
            calls();
            (1..boot::harts()).for_each(|other| {
                while FINISHED.load(SeqCst) <= other {
                    time::sleep(10_000_000);
                }
            });
            println!("calls {}", boot::harts() * boot::number("calls", 0));
        }
        Some("absent") => absent(),
        Some("overflows") => overflows(),
        Some("further") => further(),
        Some("kexec") => kexec(),
        other => panic!("no such work: {other:?}"),
    }
}

fn handled() -> &'static AtomicU64 {
    &HANDLED[boot::index(hart::id())]
}

fn count(_: &mut Frame) {
    handled().fetch_add(1, SeqCst);
}

extern "C" fn calls_and_stop() -> ! {
    calls();
    hart::stop()
}

/// A lost call shows as NOT_SUPPORTED or a stale value. One that is served twice shows as an
/// ALREADY error, or as a handler run too many.
fn calls() {
    const CALLS_PER_ROUND: u64 = 8;
    let (event, scratch) = (EventId::LOCAL_SOFTWARE, EventId::LOCAL_LOW_RAS);
    sse::listen(event, count);
    for round in 1..=boot::number("calls", 0) / CALLS_PER_ROUND {
        let priority = round << 3 | hart::id();
        assert!(sbi::offered(EID));
        sse::write(scratch, Attribute::Priority, [priority]).unwrap();
        assert_eq!(sse::get(scratch, Attribute::Priority), priority);
        assert_eq!(sse::enable(scratch), Err(Error::InvalidState));
        sse::unmask().unwrap();
        sse::inject(event, hart::id()).unwrap();
        assert_eq!(handled().load(SeqCst), round);
        sse::mask().unwrap();
    }
    FINISHED.fetch_add(1, SeqCst);
}

fn absent() {
    for round in 0.. {
        assert!(!sbi::offered(EID));
        assert_eq!(
            sbi::call(EID, Function::HartUnmask as u64, []),
            Err(Error::NotSupported)
        );
        if round % 100 == 0 {
            say(if round == 0 {
                "no SSE so far\n"
            } else {
                "still no SSE\n"
            });
        }
        time::sleep(200_000);
    }
}

/// Prints by the 16550, as QEMU offers no SBI console on some kernels.
fn say(text: &str) {
    // SAFETY: both VMMs have the transmit register there, and paging is off.
    text.bytes()
        .for_each(|byte| unsafe { (0x1000_0000 as *mut u8).write_volatile(byte) });
}

/// The emulator lets few of KVM's overflows happen, so this tries many times and counts them.
fn overflows() {
    const PERIOD: u64 = 200_000;
    sse::listen(EventId::PMU_OVERFLOW, count);
    sse::unmask().unwrap();
    for _ in 0..boot::number("tries", 100) {
        let counter = Counter::new(pmu::event::CYCLES).unwrap();
        counter.arm(PERIOD).unwrap();
        time::spin(3 * PERIOD / 2);
        counter.stop(pmu::stop::RESET).unwrap();
    }
    println!("handled {}", handled().load(SeqCst));
}

/// With paging off, fetches from an address of the upper half, and expects a trap to `stvec`.
fn kexec() {
    const VIRTUAL: u64 = 0xff60_0000_1ecd_4050;
    let (cause, pc): (u64, u64);
    // SAFETY: the trap comes back to the label, with no register changed, and `stvec` is restored.
    unsafe {
        core::arch::asm!(
            "la {vector}, 2f", "csrrw {vector}, stvec, {vector}", "jr {pc}",
            ".balign 4", "2: csrw stvec, {vector}", "csrr {cause}, scause", "csrr {pc}, sepc",
            vector = out(reg) _, cause = out(reg) cause, pc = inout(reg) VIRTUAL => pc,
        );
    }
    assert_eq!((cause, pc), (1, VIRTUAL));
}

fn further() {
    let event = EventId(boot::number("event", 0).try_into().unwrap());
    // The runtime has stacks for the standard events only, so this borrows one.
    let argument = sse::entry_argument(EventId::LOCAL_SOFTWARE, count);
    sse::call(
        Function::Register,
        [event.0.into(), sse::entry_pc(), argument],
    )
    .unwrap();
    sse::enable(event).unwrap();
    sse::unmask().unwrap();
    println!("listening");
    hart::idle_until(|| handled().load(SeqCst) > 0);
    println!("took {event}");
}
