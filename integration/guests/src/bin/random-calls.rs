//! Plays `steps=N` random SSE calls from `seed=N` on two harts, and prints all that they show. Two
//! implementations that behave alike print the same trace.
//!
//! The harts take turns. A handler goes on playing until it draws a completion, so calls are made
//! at every depth of nesting. The draws avoid what Hartbreak does differently from OpenSBI; those
//! calls come last, on lines that begin with `differs`.

#![no_std]
#![no_main]

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

use fastrand::Rng;
use test_guests::csr::TrapState;
use test_guests::sse::{self, Attribute, EventId, Frame, Function, State};
use test_guests::{boot, csr, hart, println, sbi, time};

test_guests::main!(main);

const LOCAL: EventId = EventId::LOCAL_SOFTWARE;
const GLOBAL: EventId = EventId::GLOBAL_SOFTWARE;
const PLAYED: [EventId; 3] = [LOCAL, GLOBAL, EventId::PMU_OVERFLOW];
/// Not supported, reserved, and platform-specific.
const ABSENT: [u64; 4] = [1, 2, 0x1_8000, 0xffff_c000];

static TURN: AtomicU64 = AtomicU64::new(0);
static STEPS_LEFT: AtomicU64 = AtomicU64::new(0);
static RANDOM: AtomicU64 = AtomicU64::new(0);

fn main() {
    RANDOM.store(boot::number("seed", 1), SeqCst);
    STEPS_LEFT.store(boot::number("steps", 1000), SeqCst);
    sse::write(GLOBAL, Attribute::PreferredHart, [0]).unwrap();
    hart::start_at(1, play);
    play()
}

extern "C" fn play() -> ! {
    // What a hart boots with is not specified.
    TrapState {
        sepc: 0,
        sstatus: 0,
    }
    .write();
    if hart::id() == 0 {
        hand_over();
    } else {
        await_turn();
    }
    loop {
        step(false);
    }
}

/// Only the hart whose turn it is draws.
fn draw(below: u64) -> u64 {
    let mut random = Rng::with_seed(RANDOM.load(SeqCst));
    let drawn = random.u64(..below);
    RANDOM.store(random.get_seed(), SeqCst);
    drawn
}

fn pick<T: Copy>(choices: &[T]) -> T {
    choices[boot::index(draw(choices.len() as u64))]
}

fn usually<T: Copy>(usual: T, rare: &[T]) -> T {
    if draw(12) == 0 { pick(rare) } else { usual }
}

/// Mostly nothing; otherwise bits that a 32-bit parameter must ignore.
fn high_bits() -> u64 {
    usually(0, &[1 << 32, 0xffff_ffff << 32])
}

/// Returns once it is this hart's turn and whatever the other hart sent it has been entered:
/// firmware acts on a remote inject no later than on an IPI sent after it, and a VMM no later
/// than on an SSE call.
fn await_turn() {
    time::wait_until("it is this hart's turn", || TURN.load(SeqCst) == hart::id());
    csr!(csrc sip, csr::SOFTWARE_INTERRUPT);
    hart::wake(hart::id());
    while csr!(sip) & csr::SOFTWARE_INTERRUPT == 0 {}
    sse::state(LOCAL);
}

fn hand_over() {
    // Waiting turns interrupts off now and then, and what an event finds must not depend on luck.
    csr!(csrc sstatus, csr::SSTATUS_SIE);
    TURN.store(1 - hart::id(), SeqCst);
    await_turn();
}

fn handler(frame: &mut Frame) {
    // It may have interrupted a wait for the timer, and its own steps turn interrupts on.
    let awaited = csr!(sie);
    csr!(csrw sie, 0);
    await_turn();
    let event = frame.event;
    let [sepc, flags, a6, a7] = sse::read(event, Attribute::InterruptedSepc).unwrap();
    // When one handler follows another at once, OpenSBI passes on bits that the hart lacks.
    let flags = flags & !(sse::flags::SPELP | sse::flags::SDT);
    let (hart, sstatus) = (frame.x[16], frame.sstatus & TrapState::BITS);
    println!("{hart}: enter {event} sstatus={sstatus:#x} sepc={sepc:#x} flags={flags:#x}");
    // a6 and a7 depend on the instruction that was interrupted, which also needs them back.
    sse::write(event, Attribute::InterruptedFlags, [flags, 66, 77]).unwrap();
    TrapState {
        sepc: 0,
        sstatus: 0,
    }
    .write();
    while step(true) {}
    println!("{hart}: leave {event}");
    sse::write(event, Attribute::InterruptedA6, [a6, a7]).unwrap();
    csr!(csrc sstatus, csr::SSTATUS_SIE);
    csr!(csrw sie, awaited);
}

/// Plays one step. Returns false if that is to complete the handler.
fn step(in_handler: bool) -> bool {
    if STEPS_LEFT.fetch_sub(1, SeqCst) == 0 {
        show_differences();
        sbi::power_off(false);
    }
    let event = pick(&PLAYED);
    let id = usually(event.0.into(), &ABSENT) | high_bits();
    match draw(32) {
        0..3 => {
            let entry = sse::entry_pc() + usually(0, &[1]);
            call(
                Function::Register,
                [id, entry, sse::entry_argument(event, handler)],
            );
        }
        3 => _ = call(Function::Unregister, [id]),
        4..9 => {
            if call(Function::Enable, [id]) && event.is_global() {
                hand_over();
            }
        }
        9..11 => _ = call(Function::Disable, [id]),
        11..18 => {
            let target = if event.is_global() {
                draw(2)
            } else {
                usually(draw(2), &[2, u64::MAX])
            };
            if call(Function::Inject, [id, target]) && (event.is_global() || target != hart::id()) {
                hand_over();
            }
        }
        18..20 => _ = call(Function::HartUnmask, []),
        20 => _ = call(Function::HartMask, []),
        21..24 => access(Function::ReadAttrs, event, id),
        24..28 => access(Function::WriteAttrs, event, id),
        28..31 if in_handler => return false,
        28 => _ = call(Function::Complete, []),
        _ => hand_over(),
    }
    true
}

/// Makes a call from a random trap state, and shows the result and the trap state after it.
fn call<const N: usize>(function: Function, arguments: [u64; N]) -> bool {
    let hart = hart::id();
    println!("{hart}: {function} {arguments:x?}");
    TrapState {
        sepc: 2 * draw(1 << 16),
        sstatus: draw(1 << 9),
    }
    .write();
    let result = sse::call(function, arguments);
    let after = TrapState::read();
    println!(
        "{hart}: = {result:?} sepc={:#x} sstatus={:#x}",
        after.sepc, after.sstatus
    );
    result.is_ok()
}

fn access(function: Function, event: EventId, id: u64) {
    let (first, count) = match (function, draw(4)) {
        (_, 0) => (draw(12), draw(12)),
        (Function::ReadAttrs, _) => (0, 10),
        _ => (pick(&[1, 1, 1, 2, 3, 6, 7, 8]), 1 + draw(2)),
    };
    let mut buffer = [0; 12];
    if function == Function::WriteAttrs {
        for (value, attribute) in buffer.iter_mut().zip(first..first + count) {
            *value = match attribute {
                1 => usually(draw(3), &[u32::MAX.into(), 1 << 32]),
                2 => usually(draw(4) / 3, &[2]),
                3 => usually(draw(2), &[2, u64::MAX]),
                7 => usually(draw(64), &[64]),
                _ => 2 * draw(1 << 16),
            };
        }
    }
    let (misaligned, high) = (usually(0, &[4]), usually(0, &[1]));
    let address = buffer.as_mut_ptr() as u64 + misaligned;
    let result = sse::call(
        function,
        [id, first | high_bits(), count | high_bits(), address, high],
    );
    if function == Function::ReadAttrs && sse::state(event) != State::Running {
        // They hold what the last handler put back, and that differs from run to run.
        for (value, attribute) in buffer.iter_mut().zip(first..) {
            if attribute >= Attribute::InterruptedA6 as u64 {
                *value = 0;
            }
        }
    }
    let (hart, values) = (hart::id(), &buffer[..boot::index(count)]);
    println!("{hart}: {function} {id:x} {first} +{misaligned} {high} {values:x?} = {result:?}");
}

fn show_differences() {
    // From here on no handler is entered on this hart, and the other never gets a turn.
    sse::mask().ok();
    for event in sse::EVENTS
        .into_iter()
        .filter(|event| !PLAYED.contains(event))
    {
        let result = sse::read::<1>(event, Attribute::Status).map(drop);
        println!("differs: read {event} = {result:?}");
    }
    let refused = sse::inject(GLOBAL, u64::MAX) == Err(vsbi::abi::Error::InvalidParam);
    println!("differs: a global inject checks its hart = {refused}");
}
