//! The least that the models need around them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ops::DerefMut;

use vsbi::platform::{Memory, Reg, Registers};
use vsbi::sse::{Host, Lock, Notice};

pub const RAM_START: u64 = 0x8000_0000;

/// Panics on any access that [`Memory::contains`] would not have vouched for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ram(Vec<Cell<u64>>);

impl Ram {
    pub fn new(words: usize) -> Self {
        Self(vec![Cell::new(0); words])
    }

    fn word(&self, address: u64) -> &Cell<u64> {
        assert!(address.is_multiple_of(8));
        &self.0[usize::try_from((address - RAM_START) / 8).unwrap()]
    }
}

impl Memory for Ram {
    fn contains(&self, address: u64, bytes: u64) -> bool {
        let end = u128::from(RAM_START) + 8 * self.0.len() as u128;
        address >= RAM_START && u128::from(address) + u128::from(bytes) <= end
    }

    fn read(&self, address: u64) -> u64 {
        self.word(address).get()
    }

    fn write(&self, address: u64, value: u64) {
        self.word(address).set(value);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    pub pc: u64,
    pub mode: u64,
    pub a6: u64,
    pub a7: u64,
    pub sstatus: u64,
    pub sepc: u64,
    /// Which of SPELP and SDT it has.
    pub optional: u64,
}

impl Cpu {
    fn register(&mut self, reg: Reg) -> &mut u64 {
        match reg {
            Reg::Pc => &mut self.pc,
            Reg::Mode => &mut self.mode,
            Reg::A6 => &mut self.a6,
            Reg::A7 => &mut self.a7,
            Reg::Sstatus => &mut self.sstatus,
            Reg::Sepc => &mut self.sepc,
        }
    }
}

impl Registers for Cpu {
    fn get(&mut self, reg: Reg) -> u64 {
        *self.register(reg)
    }

    fn set(&mut self, reg: Reg, value: u64) {
        *self.register(reg) = value;
    }

    fn optional_sstatus_bits(&self) -> u64 {
        self.optional
    }
}

/// Panics where a mutex would deadlock on itself.
pub struct Exclusive<T>(RefCell<T>);

impl<T> Lock<T> for Exclusive<T> {
    fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.borrow_mut()
    }
}

#[derive(Default)]
pub struct Recorder {
    pub kicked: RefCell<BTreeSet<usize>>,
    pub notices: RefCell<Vec<Notice>>,
}

impl Host for Recorder {
    type Lock<T> = Exclusive<T>;

    fn kick(&self, hart: usize) {
        self.kicked.borrow_mut().insert(hart);
    }

    fn observe(&self, notice: Notice) {
        self.notices.borrow_mut().push(notice);
    }
}
