//! Relies on what a guest finds under OpenSBI, and KVM alone does not give. `act=` picks what.
//!
//! | `act=` | Prints |
//! | --- | --- |
//! | `start` | `fs` and `scounteren` as hart 1 finds them, at each of three starts |
//! | `legacy` | a greeting and then its input, by the calls of SBI 0.1, until `q` powers it off |
//! | `timer` | `ready`, and after a key how many of its `set_timer` deadlines were `lost` or `early` |
//! | `msi` | `laps` once an MSI has gone round the other harts, which sleep with no timer |
//! | `stopei` | `cause` of the trap that it takes for that CSR |

#![no_std]
#![no_main]

use core::arch::{asm, naked_asm};
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use test_guests::{boot, csr, hart, println, sbi, time};

test_guests::main!(main);

const PUTCHAR: u64 = 1;
const GETCHAR: u64 = 2;
const SHUTDOWN: u64 = 8;

fn main() {
    match boot::option("act") {
        Some("start") => start(),
        Some("legacy") => legacy(),
        Some("timer") => timer(),
        Some("msi") => msi(),
        Some("stopei") => stopei(),
        other => panic!("unknown act {other:?}"),
    }
}

fn start() {
    /// Stores the two CSRs at `a1`, and stops.
    #[unsafe(naked)]
    extern "C" fn entry() {
        naked_asm!(
            "csrr t0, sstatus",
            "csrr t1, scounteren",
            "sd t0, 0(a1)",
            "fence",
            "sd t1, 8(a1)",
            "li a7, {hsm}",
            "li a6, 1",
            "ecall",
            hsm = const sbi::HSM,
        )
    }
    for _ in 0..3 {
        let found = [AtomicU64::new(0), AtomicU64::new(u64::MAX)];
        let arguments = [1, entry as *const () as u64, found.as_ptr() as u64];
        sbi::call(sbi::HSM, 0, arguments).unwrap();
        time::wait_until("the hart has run", || found[1].load(SeqCst) != u64::MAX);
        hart::wait_stopped(1);
        let [sstatus, scounteren] = found.map(AtomicU64::into_inner);
        let fs = u8::from(sstatus & csr::SSTATUS_FS != 0);
        println!("fs {fs} scounteren {scounteren}");
    }
}

/// These calls have no function ID, return in `a0`, and keep `a1`.
fn legacy_call(extension: u64, mut a0: u64) -> u64 {
    let mut a1 = 0xa1_u64;
    // SAFETY: the call changes no other register, and no memory.
    unsafe { asm!("ecall", inout("a0") a0, inout("a1") a1, in("a7") extension) };
    assert_eq!(a1, 0xa1);
    a0
}

fn legacy() {
    assert!([PUTCHAR, GETCHAR, SHUTDOWN].into_iter().all(sbi::offered));
    let put = |byte| assert_eq!(legacy_call(PUTCHAR, byte), 0);
    b"hello\n".iter().for_each(|&byte| put(byte.into()));
    loop {
        match legacy_call(GETCHAR, 0) {
            u64::MAX => time::sleep(time::MILLISECOND),
            key if key == u64::from(b'q') => panic!("{}", legacy_call(SHUTDOWN, 0)),
            key => put(key),
        }
    }
}

fn key_is_waiting() -> bool {
    let key = [AtomicU64::new(0)];
    sbi::call(sbi::CONSOLE, 1, [1, key.as_ptr() as u64]) == Ok(1)
}

/// Each deadline is sooner than the last, so one that is lost leaves a later one in `stimecmp`.
fn timer() {
    let (mut deadline, mut lost, mut early) = (1 << 62, 0, 0);
    println!("ready");
    while !key_is_waiting() {
        for _ in 0..200 {
            deadline -= 1;
            sbi::call(sbi::TIMER, 0, [deadline]).unwrap();
            let found = csr!(stimecmp);
            lost += u64::from(found > deadline);
            early += u64::from(found < deadline);
        }
    }
    println!("lost {lost}\nearly {early}");
    time::wait_until("there is another key", key_is_waiting);
}

fn msi() {
    const LAPS: u64 = 500;
    static READY: AtomicU64 = AtomicU64::new(1);
    static PASSED: AtomicU64 = AtomicU64::new(0);
    fn send(hart: u64) {
        // SAFETY: it is that hart's IMSIC.
        unsafe { ((0x2800_0000 + 0x1000 * hart) as *mut u32).write_volatile(1) };
    }
    extern "C" fn relay() -> ! {
        // `eidelivery`, and identity 1 in `eie0`.
        for (select, value) in [(0x70, 1), (0xc0, 2)] {
            csr!(csrw siselect, select);
            csr!(csrw sireg, value);
        }
        READY.fetch_add(1, SeqCst);
        loop {
            time::wait_for_interrupt(1 << 9);
            if csr!(stopei) != 0 {
                csr!(csrw stopei, 0);
                PASSED.fetch_add(1, SeqCst);
                send(hart::id() % (boot::harts() - 1) + 1);
            }
        }
    }
    let harts = boot::harts();
    (1..harts).for_each(|hart| hart::start_at(hart, relay));
    time::wait_until("the harts are ready", || READY.load(SeqCst) == harts);
    send(1);
    for lap in 1..=LAPS {
        time::wait_until("the MSI comes round", || {
            PASSED.load(SeqCst) >= lap * (harts - 1)
        });
    }
    println!("laps {LAPS}");
}

fn stopei() {
    let (cause, distance): (u64, u64);
    // SAFETY: the trap comes straight back here, and `stvec` is put back.
    unsafe {
        asm!(
            "la {vector}, 3f",
            "csrrw {vector}, stvec, {vector}",
            "csrw scause, zero",
            "2: csrr {cause}, 0x15c",
            ".balign 4",
            "3: csrw stvec, {vector}",
            "csrr {cause}, scause",
            "csrr {distance}, sepc",
            "la {vector}, 2b",
            "sub {distance}, {distance}, {vector}",
            vector = out(reg) _, cause = out(reg) cause, distance = out(reg) distance,
        );
    }
    println!("cause {cause}\ndistance {distance}");
}
