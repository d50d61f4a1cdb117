//! The SSE framework.

use alloc::boxed::Box;
use core::arch::asm;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU64, AtomicUsize};

use vsbi::abi::Error;
use vsbi::abi::sse::{EventId, Function, State};

use super::Needs::{Nothing, TwoHarts};
use super::{Test, eventually, expect_eq, handle, interrupt_self};
use crate::console::{Console, println};
use crate::hart::{self, Hart, Topology};
use crate::percpu::{Word, per_cpu};
use crate::preempt::{self, IrqGuard};
use crate::sched::{self, Placement};
use crate::sse::{self, Entry, Event};
use crate::trap::frame::{A6, A7};
use crate::user::{Child, Ending, programs};
use crate::workloads::{Result, ensure};
use crate::{csr, trap};

const LOCAL: EventId = EventId::LOCAL_SOFTWARE;
const GLOBAL: EventId = EventId::GLOBAL_SOFTWARE;

pub const TESTS: &[Test] = &[
    Test("sse/interrupts-off", Nothing, interrupts_off),
    Test("sse/edits-to-a6-and-a7", Nothing, edits_to_a6_and_a7),
    Test("sse/nested-stacks-and-depth", Nothing, nesting),
    Test(
        "sse/exception-in-a-handler",
        Nothing,
        exception_in_a_handler,
    ),
    Test(
        "sse/print-while-console-held",
        Nothing,
        print_while_console_held,
    ),
    Test("sse/user-mode", TwoHarts, user_mode),
    Test("sse/partial-registration", Nothing, partial_registration),
    Test("sse/follows-hotplug", TwoHarts, follows_hotplug),
    Test("sse/follows-suspend", Nothing, follows_suspend),
];

per_cpu! {
    static HANDLED: AtomicU64 = AtomicU64::new(0);
}

/// What the handlers of a test have noted.
static NOTES: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; _];

fn note(index: usize, value: usize) {
    NOTES[index].store(value, SeqCst);
}

fn take_notes() -> [usize; 4] {
    NOTES.each_ref().map(|note| note.swap(0, SeqCst))
}

fn counted(id: EventId) -> Result<Event> {
    handle(id, 0, |_| HANDLED.this_cpu().add(1))
}

/// Injects an event, and waits for its handler to run on that hart.
fn reaches(id: EventId, hart: Hart) -> Result {
    let before = HANDLED.on(hart).peek();
    sse::inject(id, hart)?;
    eventually("an event", || HANDLED.on(hart).peek() == before + 1)
}

fn interrupts_off() -> Result {
    let _event = handle(LOCAL, 0, |interrupted| {
        note(0, 1 + usize::from(interrupted.frame().interrupts_were_on()));
    })?;
    interrupt_self()?;
    expect_eq!(take_notes()[0], 2);
    let _irq = IrqGuard::new();
    interrupt_self()?;
    expect_eq!(take_notes()[0], 1);
    expect_eq!(csr::read!("sstatus") & csr::SSTATUS_SIE, 0);
    Ok(())
}

fn edits_to_a6_and_a7() -> Result {
    let _event = handle(LOCAL, 0, |interrupted| {
        let x = interrupted
            .registers()
            .expect("a running event's registers")
            .x;
        [x[A6], x[A7], x[31]]
            .iter()
            .enumerate()
            .for_each(|(index, &value)| note(index, value));
        // SAFETY: the only code that this interrupts is the call below, which expects it.
        unsafe { interrupted.set_a6_a7([0x66, 0x77]) }.expect("a running event's registers");
    })?;
    let extension = sse::transport().unwrap_or(0) as usize;
    let (mut a6, mut a7, error) = (Function::Inject as usize, extension, &mut 1);
    // SAFETY: the call takes no address, and every register that changes is declared.
    unsafe {
        asm!(
            "ecall",
            inout("a0") LOCAL.0 as usize => *error,
            inout("a1") Hart::this().id() => _,
            inout("a6") a6,
            inout("a7") a7,
            in("t6") 0x31,
        );
    }
    expect_eq!(
        take_notes(),
        [Function::Inject as usize, extension, 0x31, 0]
    );
    expect_eq!([*error, a6, a7], [0_usize, 0x66, 0x77]);
    Ok(())
}

fn nesting() -> Result {
    let observe = |index| {
        let here = 0;
        note(index, preempt::nmi_depth() as usize);
        note(index + 2, &raw const here as usize);
    };
    let inner = handle(GLOBAL, 1, move |_| observe(1))?;
    inner.prefer(Hart::this())?;
    let _outer = handle(LOCAL, 2, move |_| {
        sse::inject(GLOBAL, Hart::this()).expect("an enabled event");
        observe(0);
    })?;
    interrupt_self()?;
    let [outer_depth, inner_depth, outer_stack, inner_stack] = take_notes();
    expect_eq!(
        [outer_depth, inner_depth, preempt::nmi_depth() as usize],
        [1, 2, 0]
    );
    ensure!(
        outer_stack.abs_diff(inner_stack) > 4096,
        "two events share a stack"
    );
    Ok(())
}

/// The CSRs of a trap that is half taken, here imitated, survive a trap in the handler.
fn exception_in_a_handler() -> Result {
    let _event = handle(LOCAL, 0, |_| trap::breakpoint())?;
    let irq = IrqGuard::new();
    let breakpoints = trap::BREAKPOINTS.get(&irq).peek();
    // SAFETY: with interrupts off nothing else traps, and `sscratch` is put back below.
    unsafe {
        csr::change!("csrw", "sepc", 0x1234);
        csr::change!("csrw", "scause", 13);
        csr::change!("csrw", "stval", 0x5678);
        csr::change!("csrw", "sscratch", 0x9abc);
    }
    let injected = interrupt_self();
    let after = [
        csr::read!("sepc"),
        csr::read!("scause"),
        csr::read!("stval"),
        csr::read!("sscratch"),
    ];
    // SAFETY: it is zero in the kernel.
    unsafe { csr::change!("csrw", "sscratch", 0) };
    injected?;
    expect_eq!(after, [0x1234, 13, 0x5678, 0x9abc]);
    expect_eq!(trap::BREAKPOINTS.get(&irq).peek(), breakpoints + 1);
    Ok(())
}

fn print_while_console_held() -> Result {
    let _event = handle(LOCAL, 0, |_| {
        println!("         (a handler prints while its hart holds the console)");
        note(0, 1);
    })?;
    let _console = Console::hold();
    interrupt_self()?;
    expect_eq!(take_notes()[0], 1);
    Ok(())
}

/// A user task, whose `sp`, `gp` and `tp` are nonsense, keeps every register.
fn user_mode() -> Result {
    let _event = handle(LOCAL, 0, |interrupted| {
        NOTES[0].fetch_add(interrupted.frame().in_user_mode().into(), SeqCst);
        HANDLED.this_cpu().add(1);
    })?;
    let hart = Hart::this().next();
    for _ in 0..200 {
        let child = Child::spawn(programs::check_registers, 200_000, &[], Placement::On(hart));
        (0..10).try_for_each(|_| reaches(LOCAL, hart))?;
        expect_eq!(child.wait(), Ending::Exited(0));
        if NOTES[0].load(SeqCst) >= 10 {
            break;
        }
    }
    ensure!(take_notes()[0] >= 10, "events did not land in user mode");
    Ok(())
}

/// The last hart refuses, because the event is taken there behind the framework's back.
fn partial_registration() -> Result {
    let squatter = Entry::new(LOCAL, Box::new(|_| ()));
    // SAFETY: it is never enabled, so nothing follows its pointers.
    sched::run_on(Hart::last(), || unsafe { squatter.register() })?;
    let refusal = Event::register(LOCAL, 0, |_| ()).err();
    sched::run_on(Hart::last(), || sse::unregister(LOCAL))?;
    expect_eq!(refusal, Some(Error::InvalidState));
    for hart in Hart::all() {
        expect_eq!(sched::run_on(hart, || sse::state(LOCAL))?, State::Unused);
    }
    let _event = counted(LOCAL)?;
    reaches(LOCAL, Hart::last())
}

fn follows_hotplug() -> Result {
    let hart = Hart::this().next();
    let (local, global) = (counted(LOCAL)?, counted(GLOBAL)?);
    let state_there = || sched::run_on(hart, || sse::state(LOCAL));
    let offline = || Topology::lock().take_offline(hart);
    let online = || Topology::lock().bring_online([hart].into_iter());
    global.prefer(hart)?;
    reaches(GLOBAL, hart)?;

    offline()?;
    reaches(GLOBAL, hart.next())?;
    online()?;
    reaches(LOCAL, hart)?;

    // What changes while a hart is away holds there when it returns.
    offline()?;
    local.disable()?;
    online()?;
    expect_eq!(state_there()?, State::Registered);
    offline()?;
    drop(local);
    online()?;
    expect_eq!(state_there()?, State::Unused);
    Ok(())
}

/// An event that is pending across a suspend runs on waking, and later ones run too.
fn follows_suspend() -> Result {
    let _event = counted(LOCAL)?;
    for hart in Hart::all() {
        let before = HANDLED.on(hart).peek();
        let counts = sched::run_on(hart, || -> Result<_> {
            sse::mask();
            interrupt_self()?;
            let while_masked = HANDLED.on(hart).peek();
            hart::suspend()?;
            Ok([while_masked, HANDLED.on(hart).peek()])
        });
        expect_eq!(counts?, [before, before + 1]);
        reaches(LOCAL, hart)?;
    }
    Ok(())
}
