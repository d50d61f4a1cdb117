//! Hart 1 fires `events=N` events at hart 0, one at a time and at random moments. Hart 0 meanwhile
//! fills all its registers at random, does one thing with them, and checks every one.
//!
//! It prints `fired N` at each thousand, and at the end `handled N` and for each activity how many events landed in its own instructions.

#![no_std]
#![no_main]

mod probe;

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use fastrand::Rng;
use probe::{Body, Registers};
use test_guests::csr::TrapState;
use test_guests::sse::{self, EventId, Frame, Function};
use test_guests::{boot, csr, hart, println, sbi, time};
use vsbi::abi::{Error, encode};

test_guests::main!(main);

const FIRED: EventId = EventId::LOCAL_SOFTWARE;
/// Hart 0 injects this one at itself. The fired event outranks it, and so also lands in its handler.
const OWN: EventId = EventId::GLOBAL_SOFTWARE;
const UART_SCRATCH: u64 = 0x1000_0007;
const STATUS_BITS: u64 = TrapState::BITS | csr::SSTATUS_SUM | csr::SSTATUS_MXR;
const ECALL_FROM_USER: u64 = 8;
const LOOP_LENGTH: u64 = 10_000;
const T0: usize = 5;
const T1: usize = 6;
const T2: usize = 7;
const A0: usize = 10;
const A1: usize = 11;
const A6: usize = 16;
const A7: usize = 17;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Supervisor,
    User,
    Wfi,
    Device,
    KvmCall,
    SseCall,
    SelfInject,
}

const ACTIVITIES: [(Activity, Body); 7] = [
    (Activity::Supervisor, Body::Loop),
    (Activity::User, Body::UserLoop),
    (Activity::Wfi, Body::Wfi),
    (Activity::Device, Body::Device),
    (Activity::KvmCall, Body::Ecall),
    (Activity::SseCall, Body::Ecall),
    (Activity::SelfInject, Body::Ecall),
];

static HANDLED: AtomicU64 = AtomicU64::new(0);
static OWN_HANDLED: AtomicU64 = AtomicU64::new(0);
/// [`HANDLED`] as the current round began; it chooses the round's activity.
static ROUND_BEGAN_AT: AtomicU64 = AtomicU64::new(0);
static LANDED: [AtomicU64; ACTIVITIES.len()] = [const { AtomicU64::new(0) }; _];
static DONE: AtomicBool = AtomicBool::new(false);

fn current() -> usize {
    boot::index(ROUND_BEGAN_AT.load(SeqCst) / 8) % ACTIVITIES.len()
}

fn main() {
    sse::listen(FIRED, handler);
    sse::listen(OWN, |_| _ = OWN_HANDLED.fetch_add(1, SeqCst));
    sse::unmask().unwrap();
    (2..boot::harts()).for_each(|hart| hart::start_at(hart, compete));
    hart::start_at(1, fire);
    let mut random = Rng::with_seed(boot::number("seed", 1));
    while !DONE.load(SeqCst) {
        ROUND_BEGAN_AT.store(HANDLED.load(SeqCst), SeqCst);
        round(ACTIVITIES[current()], &mut random);
    }
    println!("handled {}", HANDLED.load(SeqCst));
    for ((activity, _), landed) in ACTIVITIES.iter().zip(&LANDED) {
        println!("{activity:?} {}", landed.load(SeqCst));
    }
}

fn handler(frame: &mut Frame) {
    assert_eq!(frame.x[A6], 0, "a6 is the hart");
    let (activity, body) = ACTIVITIES[current()];
    if body.code().contains(&frame.sepc) {
        let from_user = frame.sstatus & csr::SSTATUS_SPP == 0;
        assert_eq!(from_user, activity == Activity::User);
        LANDED[current()].fetch_add(1, SeqCst);
    }
    HANDLED.fetch_add(1, SeqCst);
}

/// Any further hart competes for the host's CPUs.
extern "C" fn compete() -> ! {
    let mut random = Rng::with_seed(hart::id());
    loop {
        time::spin(random.u64(..20 * LOOP_LENGTH));
        time::sleep(random.u64(..4 * time::MILLISECOND));
    }
}

extern "C" fn fire() -> ! {
    let mut random = Rng::with_seed(!boot::number("seed", 1));
    for fired in 1..=boot::number("events", 10_000) {
        time::spin(random.u64(..4 * LOOP_LENGTH));
        sse::inject(FIRED, 0).unwrap();
        // Some follow at once, and meet the handler's completion. The rest wait for a new round,
        // unless it takes an event to end this one.
        let at_once = random.u8(..8) == 0;
        time::wait_until("the event is handled", || {
            let asleep = ACTIVITIES[current()].0 == Activity::Wfi;
            HANDLED.load(SeqCst) == fired
                && (at_once || asleep || ROUND_BEGAN_AT.load(SeqCst) == fired)
        });
        if fired.is_multiple_of(1000) {
            println!("fired {fired}");
        }
    }
    DONE.store(true, SeqCst);
    hart::wake(0);
    hart::stop()
}

fn round((activity, body): (Activity, Body), random: &mut Rng) {
    let mut before = Registers {
        x: core::array::from_fn(|n| if n == 0 { 0 } else { random.u64(..) }),
        f: core::array::from_fn(|_| random.u64(..)),
        sstatus: csr!(sstatus) & !STATUS_BITS | random.u64(..) & STATUS_BITS,
        sepc: random.u64(..) & !1,
        scause: random.u64(..8),
        stval: random.u64(..),
    };
    prepare(activity, &mut before);
    let own = OWN_HANDLED.load(SeqCst) + u64::from(activity == Activity::SelfInject);
    let after = body.run(before);
    csr!(csrw sie, 0);
    let expected = expect(activity, before);
    assert!(
        after == expected,
        "{activity:?} left {after:x?}, not {expected:x?}"
    );
    assert_eq!(OWN_HANDLED.load(SeqCst), own);
}

fn prepare(activity: Activity, r: &mut Registers) {
    let mut call = |extension, function, argument| {
        (r.x[A7], r.x[A6], r.x[A0], r.x[A1]) = (extension, function, argument, 1);
    };
    match activity {
        Activity::Supervisor => r.x[T0] = LOOP_LENGTH,
        Activity::User => {
            r.x[T0] = LOOP_LENGTH;
            r.sepc = Body::UserLoop.code().start;
            r.sstatus &= !csr::SSTATUS_SPP;
        }
        Activity::Wfi => {
            // The interrupt is only for the very end, when no event is left to wake the hart.
            csr!(csrc sstatus, csr::SSTATUS_SIE);
            csr!(csrs sie, csr::SOFTWARE_INTERRUPT);
            r.sstatus &= !csr::SSTATUS_SIE;
        }
        Activity::Device => r.x[T1] = UART_SCRATCH,

        Activity::KvmCall => call(sbi::HSM, 2, 999),
        // Made a second time, with its result for an argument, this would answer differently.
        Activity::SseCall => call(sse::extension(), Function::Enable as u64, FIRED.0.into()),
        Activity::SelfInject => call(sse::extension(), Function::Inject as u64, OWN.0.into()),
    }
}

fn expect(activity: Activity, mut r: Registers) -> Registers {
    let mut answer = |result| {
        [r.x[A0], r.x[A1]] = encode(result);
        1
    };
    let counted = match activity {
        Activity::Supervisor | Activity::User => core::mem::take(&mut r.x[T0]),
        Activity::Wfi => 1,
        Activity::Device => {
            (r.x[A7], r.x[A0]) = (r.x[A6] & 0xff, r.x[A1] & 0xff);
            4
        }
        Activity::KvmCall => answer(Err(Error::InvalidParam)),
        Activity::SseCall => answer(Err(Error::InvalidState)),
        Activity::SelfInject => answer(Ok(0)),
    };
    r.x[T2] = r.x[T2].wrapping_add(counted);
    if activity == Activity::User {
        // `sret` moved SPIE to SIE, and the trap moved it back.
        r.sstatus &= !csr::SSTATUS_SIE;
        (r.sepc, r.scause, r.stval) = (Body::UserLoop.code().end, ECALL_FROM_USER, 0);
    }
    r
}
