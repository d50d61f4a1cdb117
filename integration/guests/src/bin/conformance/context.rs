//! What entry hands to a handler, and what completion puts back.

use core::arch::asm;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use test_guests::csr::{SSTATUS_SIE, SSTATUS_SPIE, SSTATUS_SPP, TrapState};
use test_guests::sse::{self, Attribute, EventId, Frame, Function, flags};
use test_guests::{csr, hart};

use crate::log::{self, entered};
use crate::{GLOBAL, LOCAL, events};

checks! {
    portable:
        entry_saves_and_completion_restores_the_trap_state,
        a6_is_the_hart_and_a7_the_argument,
        completion_takes_the_written_attributes,
        completion_takes_the_live_sepc_sstatus_a0_and_a1,
        a_handler_may_resume_in_user_mode,
        landing_pad_and_double_trap_bits_come_back;
    ours:
}

const SEPC: u64 = 0x1234_5678_9abc;
/// `sstatus` as the check's own code ran.
static BEFORE: AtomicU64 = AtomicU64::new(0);

fn set_trap_state(sstatus: u64) -> TrapState {
    let state = TrapState {
        sepc: SEPC,
        sstatus,
    };
    BEFORE.store(sstatus, Relaxed);
    state.write();
    state
}

fn bit_if(word: u64, test: u64, bit: u64) -> u64 {
    if word & test != 0 { bit } else { 0 }
}

/// Injects at the calling hart. Returns `a0`, `a1`, `a6` and `a7` afterwards, and whether the
/// four-byte instruction after the `ecall` ran.
fn inject_and_look(event: EventId) -> ([u64; 4], bool) {
    let mut a = [
        event.0.into(),
        hart::id(),
        Function::Inject as u64,
        sse::extension(),
    ];
    let mut ran = 0_u64;
    // SAFETY: the handlers change no registers but these.
    unsafe {
        asm!(
            "ecall", "xori {ran}, {ran}, 1",
            ran = inout(reg) ran,
            inout("a0") a[0], inout("a1") a[1], inout("a6") a[2], inout("a7") a[3],
        );
    }
    (a, ran == 1)
}

fn entry_saves_and_completion_restores_the_trap_state() {
    fn handler(frame: &mut Frame) {
        let before = BEFORE.load(Relaxed);
        let entry = SSTATUS_SPP | bit_if(before, SSTATUS_SIE, SSTATUS_SPIE);
        assert_eq!(frame.sstatus & TrapState::BITS, entry);
        let saved_flags =
            bit_if(before, SSTATUS_SPP, flags::SPP) | bit_if(before, SSTATUS_SPIE, flags::SPIE);
        let expected = [SEPC, saved_flags, Function::Inject as u64, sse::extension()];
        assert_eq!(
            sse::read(frame.event, Attribute::InterruptedSepc),
            Ok(expected)
        );
        // SAFETY: `sepc` points into this program, just after an instruction of four bytes.
        let previous = unsafe { ((frame.sepc - 4) as *const u32).read_unaligned() };
        assert_eq!(previous, 0x73, "sepc follows the ecall");
        assert_eq!(frame.x[10], 0, "the call's result is in place");
        log::note(frame);
    }
    for event in events() {
        sse::listen(event, handler);
        for bits in 0..8 {
            let sstatus = bit_if(bits, 1, SSTATUS_SIE)
                | bit_if(bits, 2, SSTATUS_SPIE)
                | bit_if(bits, 4, SSTATUS_SPP);
            let before = set_trap_state(sstatus);
            let after = inject_and_look(event);
            assert_eq!(TrapState::read(), before);
            assert_eq!(
                after,
                ([0, 0, Function::Inject as u64, sse::extension()], true)
            );
            log::expect(&[entered(event, 0)]);
        }
    }
}

fn a6_is_the_hart_and_a7_the_argument() {
    for event in [LOCAL, GLOBAL] {
        hart::on(2, || {
            sse::listen(event, |frame| {
                assert_eq!(frame.x[16], 2);
                assert_eq!(frame.x[17], sse::get(frame.event, Attribute::EntryArg));
                log::note(frame);
            });
            sse::inject(event, 2).unwrap();
        });
        log::expect(&[entered(event, 2)]);
    }
}

fn completion_takes_the_written_attributes() {
    for event in [LOCAL, GLOBAL] {
        sse::listen(event, |frame| {
            let written = [0xabc0, flags::SPP, 66, u64::MAX];
            sse::write(frame.event, Attribute::InterruptedSepc, written).unwrap();
        });
        set_trap_state(SSTATUS_SPIE);
        assert_eq!(inject_and_look(event), ([0, 0, 66, u64::MAX], true));
        let expected = TrapState {
            sepc: 0xabc0,
            sstatus: SSTATUS_SPP,
        };
        assert_eq!(TrapState::read(), expected);
    }
}

fn completion_takes_the_live_sepc_sstatus_a0_and_a1() {
    sse::listen(LOCAL, |frame| {
        frame.sepc += 4;
        frame.sstatus ^= SSTATUS_SPIE;
        (frame.x[10], frame.x[11]) = (100, 111);
    });
    for enabled in [0, SSTATUS_SIE] {
        set_trap_state(enabled);
        let ([a0, a1, ..], ran) = inject_and_look(LOCAL);
        assert_eq!((a0, a1, ran), (100, 111, false));
        assert_eq!(TrapState::read().sstatus, enabled ^ SSTATUS_SIE);
    }
}

fn a_handler_may_resume_in_user_mode() {
    const ECALL_FROM_USER: u64 = 8;
    sse::listen(LOCAL, |frame| frame.sstatus &= !SSTATUS_SPP);
    csr!(csrw scause, 0);
    // SAFETY: the second `ecall` traps to the label, which puts the trap vector back. Were it made
    // in supervisor mode, it would be a harmless call that leaves `scause` alone.
    unsafe {
        asm!(
            "la {vector}, 1f", "csrrw {vector}, stvec, {vector}",
            "ecall", "ecall",
            ".balign 4", "1: csrw stvec, {vector}",
            vector = out(reg) _,
            inout("a0") u64::from(LOCAL.0) => _, inout("a1") 0_u64 => _,
            in("a6") Function::Inject as u64, in("a7") sse::extension(),
        );
    }
    assert_eq!(csr!(scause), ECALL_FROM_USER);
}

/// A hart without Zicfilp or Ssdbltrp keeps the bit at zero, and then so must the flag be.
fn landing_pad_and_double_trap_bits_come_back() {
    const BITS: [(u64, u64); 2] = [(1 << 23, flags::SPELP), (1 << 24, flags::SDT)];
    sse::listen(LOCAL, |frame| {
        let saved = sse::get(LOCAL, Attribute::InterruptedFlags);
        for (bit, flag) in BITS {
            assert_eq!(saved & flag, bit_if(BEFORE.load(Relaxed), bit, flag));
        }
        log::note(frame);
    });
    for (bit, _) in BITS {
        csr!(csrs sstatus, bit);
        BEFORE.store(csr!(sstatus), Relaxed);
        sse::inject(LOCAL, 0).unwrap();
        assert_eq!(csr!(sstatus), BEFORE.load(Relaxed));
        csr!(csrc sstatus, bit);
        log::expect(&[entered(LOCAL, 0)]);
    }
}
