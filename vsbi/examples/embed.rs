//! Embeds the SSE model in a machine of one hart, and takes an event from raise to completion.

use std::cell::{Cell, RefCell};
use std::ops::DerefMut;

use vsbi::abi::sse::{EventId, Function, STANDARD_EVENTS};
use vsbi::platform::{Call, Memory, Reg, Registers};
use vsbi::sse::{Host, Lock, Origin, Reply, Sse};

/// One thread needs no real lock. With a thread for each hart, wrap a mutex or a spinlock.
struct Unshared<T>(RefCell<T>);

impl<T> Lock<T> for Unshared<T> {
    fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.borrow_mut()
    }
}

#[derive(Default)]
struct Machine {
    kicked: Cell<bool>,
}

impl Host for Machine {
    type Lock<T> = Unshared<T>;

    /// A VMM signals the hart's thread here, and firmware sends it an IPI.
    fn kick(&self, _hart: usize) {
        self.kicked.set(true);
    }
}

/// A VMM asks its hypervisor for these, and firmware has them in its trap frame and CSRs.
#[derive(Clone, Debug, Default, PartialEq)]
struct Hart([u64; 6]);

impl Registers for Hart {
    fn get(&mut self, reg: Reg) -> u64 {
        self.0[reg as usize]
    }

    fn set(&mut self, reg: Reg, value: u64) {
        self.0[reg as usize] = value;
    }
}

/// RAM from address 0, through which the guest reads and writes attributes.
struct Ram(Vec<Cell<u64>>);

impl Ram {
    fn word(&self, address: u64) -> &Cell<u64> {
        &self.0[usize::try_from(address / 8).unwrap()]
    }
}

impl Memory for Ram {
    fn contains(&self, address: u64, bytes: u64) -> bool {
        let end = address.checked_add(bytes);
        end.is_some_and(|end| end <= 8 * self.0.len() as u64)
    }

    fn read(&self, address: u64) -> u64 {
        self.word(address).get()
    }

    fn write(&self, address: u64, value: u64) {
        self.word(address).set(value);
    }
}

fn main() {
    const EVENT: EventId = EventId::LOCAL_SOFTWARE;
    const HANDLER: u64 = 0x2000;
    const ARGUMENT: u64 = 42;

    let sse = Sse::new(Machine::default(), 1, &STANDARD_EVENTS);
    let ram = Ram(vec![Cell::new(0); 512]);
    let mut hart = Hart::default();
    hart.set(Reg::Mode, 1);
    hart.set(Reg::Pc, 0x1000);

    // What to do when the guest makes an `ecall` with the SSE extension's ID in `a7`.
    let ecall = |hart: &mut Hart, function: Function, [a0, a1, a2]: [u64; 3]| {
        let call = Call {
            function: function as u64,
            args: [a0, a1, a2, 0, 0, 0],
        };
        // On `Reply::Return`, a real hart gets the result in `a0` and `a1`.
        let reply = sse.call(0, call, hart, &ram);
        sse.deliver(0, hart);
        reply
    };

    // The guest sets its handler up.
    let event = EVENT.0.into();
    for (function, args) in [
        (Function::Register, [event, HANDLER, ARGUMENT]),
        (Function::Enable, [event, 0, 0]),
        (Function::HartUnmask, [0; 3]),
    ] {
        assert_eq!(ecall(&mut hart, function, args), Reply::Return(Ok(0)));
    }
    let interrupted = hart.clone();

    // The host raises the event. The kicked hart enters the handler, though its interrupts are off.
    sse.raise(EVENT, 0, Origin::Host).unwrap();
    assert!(sse.host().kicked.take());
    assert_eq!(sse.deliver(0, &mut hart), Some(EVENT));
    assert_eq!((hart.get(Reg::Pc), hart.get(Reg::A7)), (HANDLER, ARGUMENT));
    println!("{EVENT} interrupted {:#x}", hart.get(Reg::Sepc));

    // The handler completes, and the hart is as it was.
    let reply = ecall(&mut hart, Function::Complete, [0; 3]);
    assert!(matches!(reply, Reply::Resumed { event: EVENT, .. }));
    assert_eq!(hart, interrupted);
    println!("resumed at {:#x}", hart.get(Reg::Pc));
}
