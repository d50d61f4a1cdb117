//! Something to aim breakpoints at: sound code, and code with windows one instruction wide in which
//! an event does harm. `code.S` names each window.
//!
//! Every hart calls `sound` in a loop, and hart 0 calls `flawed` too. Before that hart 0 calls
//! `once` and prints `ready`. It prints `round N` ten times a second, and powers off after `rounds=`.
//!
//! Software events print `EVENT on HART at PC, t1=N`. `local-low-ras` prints whether the code is intact.
//!
//! `fill=N` marks each page of N MiB of RAM, and `local-low-ras` checks the marks. With `churn=1`
//! they are written again in every round.

#![no_std]
#![no_main]

use core::arch::global_asm;
use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use test_guests::sse::{self, EventId, Frame};
use test_guests::time::{self, MILLISECOND};
use test_guests::{boot, csr, hart, println};

test_guests::main!(main);

const T1: usize = 6;
const T2: usize = 7;
/// RAM that nothing else uses.
const FILL_START: u64 = 0x8100_0000;

/// What `flawed` shares with the handler. `code.S` relies on the order.
#[repr(C)]
struct Shared {
    /// Meant to be equal whenever the handler looks.
    twins: [AtomicU64; 2],
    /// The handler adds to it, and `flawed` takes what is there.
    inbox: AtomicU64,
    lock: AtomicU64,
    /// While set, the handler takes `t2` to be free.
    lent: AtomicU64,
    /// `flawed` sets and clears the first. If the handler sees it, it sets the second for good.
    gate: [AtomicU64; 2],
}

// SAFETY: it is all integers.
static SHARED: Shared = unsafe { core::mem::zeroed() };
static SENT: AtomicU64 = AtomicU64::new(0);
static CALLS: AtomicU64 = AtomicU64::new(0);
static CODE_SUM: AtomicU64 = AtomicU64::new(0);

global_asm!(include_str!("code.S"));

unsafe extern "C" {
    /// Adds one to the counter, and returns how often its own `ebreak` trapped.
    safe fn sound(counter: &AtomicU64) -> u64;
    /// Returns what it took from the inbox.
    safe fn flawed(shared: &Shared) -> u64;
    safe fn once(shared: &Shared);
    safe fn on_trap();
    safe fn code_end();
}

fn main() {
    CODE_SUM.store(code_sum(), SeqCst);
    prepare();
    sse::listen(EventId::GLOBAL_SOFTWARE, on_software);
    sse::listen(EventId::LOCAL_LOW_RAS, |_| {
        // SAFETY: the address is RAM that holds no Rust object.
        let is_marked = |at| unsafe { (at as *const u64).read_volatile() } == at;
        assert!(filled_pages().all(is_marked), "a page has lost its mark");
        let intact = code_sum() == CODE_SUM.load(SeqCst);
        println!("code {}", if intact { "intact" } else { "changed" });
    });
    once(&SHARED);
    fill();
    (1..boot::harts()).for_each(|other| hart::start_at(other, other_hart));
    println!("ready");

    let (mut received, churns) = (0, boot::number("churn", 0) != 0);
    for round in 0..boot::number("rounds", u64::MAX) {
        let start = time::now();
        while time::now() - start < 100 * MILLISECOND {
            received += flawed(&SHARED);
            call_sound();
        }
        // A lost message shows only here, long after the event that lost it.
        let sent = SENT.load(SeqCst);
        assert!(
            received + SHARED.inbox.load(SeqCst) >= sent,
            "a message was lost"
        );
        if churns {
            fill();
        }
        println!("round {round}");
    }
}

fn filled_pages() -> impl Iterator<Item = u64> {
    (FILL_START..FILL_START + (boot::number("fill", 0) << 20)).step_by(4096)
}

fn fill() {
    // SAFETY: the address is RAM that holds no Rust object.
    filled_pages().for_each(|at| unsafe { (at as *mut u64).write_volatile(at) });
}

extern "C" fn other_hart() -> ! {
    prepare();
    loop {
        call_sound();
    }
}

fn prepare() {
    csr!(csrw stvec, on_trap as *const () as u64);
    sse::listen(EventId::LOCAL_SOFTWARE, on_software);
    sse::unmask().unwrap();
}

fn call_sound() {
    assert_eq!(sound(&CALLS), 1, "the guest's own ebreak did not trap once");
    time::sleep(MILLISECOND / 2);
}

fn code_sum() -> u64 {
    let code = (sound as *const () as usize..code_end as *const () as usize).step_by(2);
    // SAFETY: all of it is code from `code.S`.
    code.map(|at| u64::from(unsafe { (at as *const u16).read_volatile() }))
        .sum()
}

#[unsafe(no_mangle)]
fn on_software(frame: &mut Frame) {
    let (event, hart) = (frame.event, hart::id());
    println!("{event} on {hart} at {:#x}, t1={}", frame.sepc, frame.x[T1]);
    if hart != 0 {
        return;
    }
    let is_set = |word: &AtomicU64| word.load(SeqCst) != 0;
    assert_eq!(SHARED.twins[0].load(SeqCst), SHARED.twins[1].load(SeqCst));
    SHARED.inbox.fetch_add(1, SeqCst);
    SENT.fetch_add(1, SeqCst);
    hart::idle_until(|| !is_set(&SHARED.lock));
    frame.x[T2] += u64::from(is_set(&SHARED.lent));
    SHARED.gate[1].fetch_or(SHARED.gate[0].load(SeqCst), SeqCst);
}
