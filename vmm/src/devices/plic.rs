//! A platform-level interrupt controller (RISC-V PLIC specification 1.0.0), for hosts where
//! KVM offers no AIA. All of its sources are level-triggered, and they fit one word.

use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use vsbi::abi::low_word;

use super::bus::BusDevice;
use super::{IrqChip, Mismatch};
use crate::arch::layout::IRQ_SOURCES;
use crate::sys::index;
use crate::sys::sync::lock;

const PENDING: u64 = 0x1000;
const ENABLES: u64 = 0x2000;
const ENABLE_STRIDE: u64 = 0x80;
const CONTEXTS: u64 = 0x20_0000;
const CONTEXT_STRIDE: u64 = 0x1000;
const PRIORITY_MASK: u32 = 7;
const SOURCES: usize = IRQ_SOURCES as usize + 1;

pub struct Plic {
    interrupts: Arc<dyn IrqChip>,
    inner: Mutex<Inner>,
}

struct Inner {
    state: State,
    /// The sources whose line is high. Devices drive these again after a restore.
    lines: u32,
    /// What each hart was last told.
    raised: Vec<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    priorities: [u32; SOURCES],
    /// Requests that the gateways have forwarded. Only a claim takes one back.
    #[serde(default)]
    pending: u32,
    /// Sources that were claimed and await completion.
    claimed: u32,
    harts: Vec<Context>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Context {
    enabled: u32,
    threshold: u32,
}

enum Register {
    Priority(usize),
    Pending,
    Enable(usize),
    Threshold(usize),
    Claim(usize),
}

impl State {
    fn new(harts: usize) -> Self {
        Self {
            priorities: [0; SOURCES],
            pending: 0,
            claimed: 0,
            harts: vec![Context::default(); harts],
        }
    }

    /// The harts that have enabled a source.
    pub fn targets(&self, irq: u32) -> impl Iterator<Item = usize> {
        (0..self.harts.len()).filter(move |&hart| self.harts[hart].enabled >> irq & 1 != 0)
    }

    fn decode(&self, offset: u64) -> Option<Register> {
        // Even contexts are machine mode's, which a guest does not have.
        let context = |base: u64, stride: u64| {
            let index = usize::try_from((offset - base) / stride).ok()?;
            let present = index % 2 == 1 && index / 2 < self.harts.len();
            present.then_some((index / 2, (offset - base) % stride))
        };
        match offset {
            4..PENDING if offset / 4 < SOURCES as u64 => {
                Some(Register::Priority(index(offset / 4)))
            }
            PENDING => Some(Register::Pending),
            ENABLES..CONTEXTS => match context(ENABLES, ENABLE_STRIDE)? {
                (hart, 0) => Some(Register::Enable(hart)),
                _ => None,
            },
            CONTEXTS.. => match context(CONTEXTS, CONTEXT_STRIDE)? {
                (hart, 0) => Some(Register::Threshold(hart)),
                (hart, 4) => Some(Register::Claim(hart)),
                _ => None,
            },
            _ => None,
        }
    }

    /// The most urgent pending source that `hart` has enabled, if its priority is above `floor`.
    fn best(&self, hart: usize, mut floor: u32) -> Option<u32> {
        let mut candidates = self.pending & self.harts[hart].enabled;
        let mut best = None;
        while candidates != 0 {
            let irq = candidates.trailing_zeros();
            candidates &= candidates - 1;
            if self.priorities[irq as usize] > floor {
                (best, floor) = (Some(irq), self.priorities[irq as usize]);
            }
        }
        best
    }
}

impl Plic {
    pub fn new(harts: usize, interrupts: Arc<dyn IrqChip>) -> Self {
        let inner = Inner {
            state: State::new(harts),
            lines: 0,
            raised: vec![false; harts],
        };
        Self {
            interrupts,
            inner: Mutex::new(inner),
        }
    }

    /// Makes a change, and tells the harts that it affects.
    fn change<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let inner = &mut *lock(&self.inner);
        let result = change(inner);
        inner.state.pending |= inner.lines & !inner.state.claimed;
        for (hart, raised) in inner.raised.iter_mut().enumerate() {
            let threshold = inner.state.harts[hart].threshold;
            let level = inner.state.best(hart, threshold).is_some();
            if std::mem::replace(raised, level) != level {
                self.interrupts.set_external(hart, level);
            }
        }
        result
    }

    pub fn set_line(&self, irq: u32, level: bool) {
        self.change(|inner| inner.lines = inner.lines & !(1 << irq) | u32::from(level) << irq);
    }

    pub fn reset(&self) {
        self.change(|inner| inner.state = State::new(inner.raised.len()));
    }

    pub fn save(&self) -> State {
        lock(&self.inner).state.clone()
    }

    pub fn restore(&self, state: &State) -> Result<(), Mismatch> {
        self.change(|inner| {
            let (saved, ours) = (state.harts.len(), inner.raised.len());
            Mismatch::compare("the PLIC", "number of harts", saved, ours)?;
            inner.state = state.clone();
            Ok(())
        })
    }
}

impl BusDevice for Plic {
    fn read(&self, offset: u64, _: usize) -> u64 {
        self.change(|inner| match inner.state.decode(offset) {
            Some(Register::Priority(irq)) => inner.state.priorities[irq],
            Some(Register::Pending) => inner.state.pending,
            Some(Register::Enable(hart)) => inner.state.harts[hart].enabled,
            Some(Register::Threshold(hart)) => inner.state.harts[hart].threshold,
            // "The claim operation is not affected by the setting of the priority threshold."
            Some(Register::Claim(hart)) => {
                let irq = inner.state.best(hart, 0).unwrap_or(0);
                // There is no source 0.
                let bit = 1 << irq & !1;
                inner.state.pending &= !bit;
                inner.state.claimed |= bit;
                irq
            }
            None => 0,
        })
        .into()
    }

    fn write(&self, offset: u64, _: usize, value: u64) {
        let value = low_word(value);
        self.change(|Inner { state, .. }| match state.decode(offset) {
            Some(Register::Priority(irq)) => state.priorities[irq] = value & PRIORITY_MASK,
            Some(Register::Enable(hart)) => state.harts[hart].enabled = value & !1,
            Some(Register::Threshold(hart)) => state.harts[hart].threshold = value & PRIORITY_MASK,
            // Completing a source that is not enabled for the context is ignored.
            Some(Register::Claim(hart)) => {
                state.claimed &=
                    !(1u32.checked_shl(value).unwrap_or(0) & state.harts[hart].enabled);
            }
            Some(Register::Pending) | None => {}
        });
    }
}
