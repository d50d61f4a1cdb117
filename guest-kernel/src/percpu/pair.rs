//! Compare-and-exchange of 128 bits.
//!
//! With Zacas it is one instruction, like every other operation. Without, no instruction is wide
//! enough, and turning interrupts off keeps no SSE handler out. So the fallback also marks the hart
//! busy, and a handler that arrives meanwhile has its own attempt on any pair [`Refused::Busy`].
//! No one ever sees or stores half a value, and tasks and interrupt handlers are never refused so.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU8, AtomicU64, compiler_fence};

use super::isa::{self, ZACAS};
use super::{ThisCpu, hart_read, hart_write, operation, per_cpu};
use crate::preempt::IrqGuard;

#[repr(C, align(16))]
pub struct Pair([AtomicU64; 2]);

impl Pair {
    pub const fn new(value: u128) -> Self {
        let [low, high] = halves(value);
        Self([AtomicU64::new(low), AtomicU64::new(high)])
    }

    /// Two loads: exact only while the pair's hart leaves it alone.
    pub fn peek(&self) -> u128 {
        whole([self.0[0].load(Relaxed), self.0[1].load(Relaxed)])
    }

    /// Two stores, with the same proviso.
    pub fn poke(&self, value: u128) {
        for (half, bits) in self.0.iter().zip(halves(value)) {
            half.store(bits, Relaxed);
        }
    }
}

const fn halves(value: u128) -> [u64; 2] {
    [value as u64, (value >> 64) as u64]
}

fn whole([low, high]: [u64; 2]) -> u128 {
    u128::from(high) << 64 | u128::from(low)
}

/// Why nothing was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// The pair held this instead.
    Found(u128),
    /// This SSE handler has interrupted the fallback. Trying again cannot help.
    Busy,
}

per_cpu! {
    static BUSY: AtomicU8 = AtomicU8::new(0);
}

impl<const RECOVER: bool> ThisCpu<'_, Pair, RECOVER> {
    #[inline(always)]
    pub fn cmpxchg128(&self, expected: u128, new: u128) -> Result<(), Refused> {
        let found = if isa::has(ZACAS) {
            let ([mut low, mut high], [new_low, new_high]) = (halves(expected), halves(new));
            // SAFETY: the base is an aligned per-CPU pair, and the hart has the instruction. It
            // names only the even register of each pair, so all four are fixed.
            unsafe {
                operation!(
                    RECOVER,
                    self.0.base(),
                    ["amocas.q t1, t3, ({address})"],
                    inout("t1") low,
                    inout("t2") high,
                    in("t3") new_low,
                    in("t4") new_high,
                );
            }
            whole([low, high])
        } else {
            self.exclusively(|pair| {
                let found = pair.peek();
                if found == expected {
                    pair.poke(new);
                }
                found
            })?
        };
        match found == expected {
            true => Ok(()),
            false => Err(Refused::Found(found)),
        }
    }

    /// The fallback's critical section.
    #[inline(always)]
    pub fn exclusively<T>(&self, code: impl FnOnce(&Pair) -> T) -> Result<T, Refused> {
        let irq = IrqGuard::new();
        // A handler that comes between this test and the store is done before the store.
        if hart_read!(BUSY) != 0 {
            // Whoever made the hart busy holds a guard too.
            irq.drop_nested();
            return Err(Refused::Busy);
        }
        hart_write!(BUSY, 1);
        compiler_fence(SeqCst);
        let result = code(self.0.get(&irq));
        compiler_fence(SeqCst);
        hart_write!(BUSY, 0);
        Ok(result)
    }
}
