//! Holds state that a snapshot could lose. It prints `ready`, and after a byte from the console
//! checks all of it, prints `survived` and powers off.
//!
//! | Hart | Holds |
//! | --- | --- |
//! | 0 | a running counter, a stopped one and the shared page; the time; a timer that is about to ring |
//! | 1 | patterns in its FP registers and CSRs and, with `vector=1`, its vector registers |
//! | 2 | three nested handlers, and an event that waits for them |
//! | 3 | an IPI that it has not taken yet |
//! | 4 | a timer that is far off |
//! | 5 | nothing: it has never started |
//!
//! With `churn=1` the last hart instead starts all the others over and over, and they stop at once.
//! It prints `round N` now and then.

#![no_std]
#![no_main]

use core::arch::asm;
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use test_guests::boot::{self, MAX_HARTS};
use test_guests::pmu::{self, Counter};
use test_guests::sse::{self, EventId, Frame};
use test_guests::time::{self, MILLISECOND};
use test_guests::{csr, hart, println, sbi};

test_guests::main!(main);

/// Each is more urgent than the one before.
const NESTED: [EventId; 3] = [
    EventId::GLOBAL_LOW_RAS,
    EventId::LOCAL_LOW_RAS,
    EventId::LOCAL_HIGH_RAS,
];
const WAITING: EventId = EventId::LOCAL_SOFTWARE;
const SSTATUS_VS: u64 = 3 << 9;
/// Room for a VLEN of 512.
const VECTOR_WORDS: usize = 32 * 8;

static HOLDING: AtomicU64 = AtomicU64::new(0);
static RELEASED: AtomicBool = AtomicBool::new(false);
static CHECKED: AtomicU64 = AtomicU64::new(0);
/// A digit for each handler that has ended on hart 2.
static ENDED: AtomicU64 = AtomicU64::new(0);
static ARRIVALS: [AtomicU64; MAX_HARTS] = [const { AtomicU64::new(0) }; _];

fn main() {
    if boot::number("churn", 0) == 1 {
        hart::start_at(boot::harts() - 1, churn);
        hart::stop();
    }
    pmu::share_snapshot().unwrap();
    let [running, stopped] = [(); 2].map(|()| Counter::new(pmu::event::CYCLES).unwrap());
    running.start(pmu::start::SET_VALUE, 1 << 50).unwrap();
    stopped.start(pmu::start::SET_VALUE, 1 << 40).unwrap();
    stopped.stop(0).unwrap();
    for (hart, main) in (1..).zip([registers as hart::Main, handlers, ipi, far_timer]) {
        hart::start_at(hart, main);
    }
    time::wait_until("all hold their state", || HOLDING.load(SeqCst) == 4);
    let (counts, mut last) = ([running.read(), stopped.read()], time::now());
    println!("ready");

    let mut byte = 0_u8;
    while sbi::call(sbi::CONSOLE, 1, [1, &raw mut byte as u64]) != Ok(1) {
        time::sleep(20 * MILLISECOND);
        let now = time::now();
        assert!(
            now > last && now - last < 600_000 * MILLISECOND,
            "time jumped"
        );
        last = now;
    }
    let now = running.read();
    assert!((counts[0]..1 << 51).contains(&now), "a counter jumped");
    time::wait_until("the counter counts on", || running.read() > now);
    assert_eq!(stopped.read(), counts[1]);
    assert!(!running.stop_and_look());

    RELEASED.store(true, SeqCst);
    [1, 2, 4].into_iter().for_each(hart::wake);
    hart::wait_stopped(5);
    hart::start(5);
    hart::on(5, || ());
    time::wait_until("all have checked", || CHECKED.load(SeqCst) == 4);
    println!("survived");
}

fn hold() {
    HOLDING.fetch_add(1, SeqCst);
    hart::idle_until(|| RELEASED.load(SeqCst));
}

fn checked() -> ! {
    CHECKED.fetch_add(1, SeqCst);
    hart::stop()
}

/// Loads or stores `f0` to `f31`. Nothing else on this hart uses them.
macro_rules! floats {
    ($op:literal, $words:expr) => {
        // SAFETY: the array has 32 words.
        unsafe {
            asm!(
                ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                concat!($op, " f\\n, 8 * \\n({0})"),
                ".endr",
                in(reg) $words,
            )
        }
    };
}

/// The same for `v0` to `v31`, followed by one more instruction. Returns the bytes moved.
macro_rules! vectors {
    ($op:literal, $words:expr, $then:literal) => {{
        let bytes = 32 * boot::index(csr!(vlenb));
        assert!(bytes <= 8 * VECTOR_WORDS);
        // SAFETY: the array has room, as just checked.
        unsafe {
            asm!(
                ".option push", ".option arch, +v",
                ".irp n, 0,8,16,24", concat!($op, " v\\n, ({0})"), "add {0}, {0}, {1}", ".endr",
                $then,
                ".option pop",
                inout(reg) $words => _, in(reg) bytes / 4,
            )
        };
        bytes
    }};
}

extern "C" fn registers() -> ! {
    let pattern: [u64; VECTOR_WORDS] =
        core::array::from_fn(|index| (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let vector = boot::number("vector", 0) == 1;
    let csrs = || {
        [
            csr!(fcsr),
            csr!(sscratch),
            csr!(stval),
            csr!(sepc),
            csr!(scause),
        ]
    };
    let vector_csrs = || vector.then(|| [csr!(vl), csr!(vtype), csr!(vcsr)]);
    floats!("fld", pattern.as_ptr());
    csr!(csrw fcsr, 0x55);
    csr!(csrw sscratch, pattern[0]);
    csr!(csrw stval, 0x1234);
    csr!(csrw sepc, 0x5678);
    csr!(csrw scause, 13);
    if vector {
        csr!(csrs sstatus, SSTATUS_VS);
        csr!(csrw vcsr, 5);
        vectors!(
            "vl8r.v",
            pattern.as_ptr(),
            "vsetivli zero, 3, e32, m2, ta, mu"
        );
    }
    let before = (csrs(), vector_csrs());
    hold();

    assert_eq!((csrs(), vector_csrs()), before);
    let mut found = [0; VECTOR_WORDS];
    floats!("fsd", found.as_mut_ptr());
    assert_eq!(found[..32], pattern[..32], "FP registers");
    if vector {
        found.fill(0);
        let words = vectors!("vs8r.v", found.as_mut_ptr(), "") / 8;
        assert_eq!(found[..words], pattern[..words], "vector registers");
    }
    checked()
}

extern "C" fn handlers() -> ! {
    for event in NESTED.into_iter().chain([WAITING]) {
        sse::listen(event, nest);
    }
    sse::unmask().unwrap();
    sse::inject(NESTED[0], hart::id()).unwrap();
    assert_eq!(ENDED.load(SeqCst), 3214, "the order of the handlers' ends");
    checked()
}

fn nest(frame: &mut Frame) {
    let depth = NESTED.iter().position(|&event| event == frame.event);
    let saved = || sse::read::<4>(frame.event, sse::Attribute::InterruptedSepc);
    let before = saved();
    match depth {
        Some(depth @ (0 | 1)) => sse::inject(NESTED[depth + 1], hart::id()).unwrap(),
        Some(_) => {
            sse::inject(WAITING, hart::id()).unwrap();
            hold();
        }
        None => {}
    }
    assert_eq!(saved(), before);
    ENDED.store(
        ENDED.load(SeqCst) * 10 + depth.unwrap_or(3) as u64 + 1,
        SeqCst,
    );
}

extern "C" fn ipi() -> ! {
    hart::wake(hart::id());
    HOLDING.fetch_add(1, SeqCst);
    while !RELEASED.load(SeqCst) {
        time::sleep(20 * MILLISECOND);
    }
    // Nothing else will end this wait.
    sbi::call(sbi::TIMER, 0, [u64::MAX]).unwrap();
    time::wait_for_interrupt(csr::SOFTWARE_INTERRUPT);
    assert_ne!(csr!(sip) & csr::SOFTWARE_INTERRUPT, 0);
    checked()
}

extern "C" fn far_timer() -> ! {
    sbi::call(sbi::TIMER, 0, [csr!(time) + (1 << 40)]).unwrap();
    hold();
    assert_eq!(csr!(sip) & csr::TIMER_INTERRUPT, 0, "the timer rang early");
    checked()
}

extern "C" fn churn() -> ! {
    for round in 0.. {
        for other in 0..hart::id() {
            hart::wait_stopped(other);
            assert_eq!(ARRIVALS[boot::index(other)].load(SeqCst), round);
            hart::start_at(other, visit);
        }
        if round % 10 == 0 {
            println!("round {round}");
        }
    }
    unreachable!()
}

/// A start that was lost would instead return from the last `hart_stop`, and panic.
extern "C" fn visit() -> ! {
    sse::listen(WAITING, |_| {
        ARRIVALS[boot::index(hart::id())].fetch_add(1, SeqCst);
    });
    sse::unmask().unwrap();
    sse::inject(WAITING, hart::id()).unwrap();
    hart::stop()
}
