//! Looking at what a hart is doing, once or at a steady rate.
//!
//! The hart's own thread takes each sample when its timer's signal has ended `KVM_RUN`. Register
//! ioctls are the cost that we control: a sample takes one for the pc, and three more for a stack.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use vsbi::platform::sstatus::SIE;
use vsbi::platform::{Reg, Registers as _};

use super::sbi::{HART_SUSPEND, HSM};
use super::signals::{self, TICK};
use super::timer::SignalTimer;
use super::{Hart, State};
use crate::paging::AddressSpace;
use crate::qmp::tools::{Activity, HartSamples, HartStack, Trap};
use crate::sync::lock;
use crate::unwind::{Context, Stack, is_high, to_text, unwind};
use crate::vm::kvm::{self, RegId};

const WFI: u32 = 0x1050_0073;
const ECALL: u32 = 0x0000_0073;
const RA: RegId = RegId::core(1);
const FP: RegId = RegId::core(8);

/// One hart's samples since the main thread last took them.
#[derive(Default)]
pub struct Tally {
    stacks: ahash::HashMap<Stack, u64>,
    counts: HartSamples,
    /// How many addresses `stacks` holds, and may hold.
    used: usize,
    room: usize,
}

impl Tally {
    pub fn new(hart: usize, room: usize) -> Self {
        let mut tally = Self {
            room,
            ..Self::default()
        };
        tally.counts.hart = hart;
        tally
    }

    /// Empties it, keeping the hart from it only for a moment.
    pub fn take(tally: &Mutex<Self>) -> HartSamples {
        let mut tally = lock(tally);
        let stacks = Vec::from_iter(tally.stacks.drain());
        let none = HartSamples {
            hart: tally.counts.hart,
            ..HartSamples::default()
        };
        let counts = std::mem::replace(&mut tally.counts, none);
        tally.used = 0;
        drop(tally);
        HartSamples {
            stacks: stacks
                .into_iter()
                .map(|(stack, count)| (to_text(&stack), count))
                .collect(),
            ..counts
        }
    }

    fn add(&mut self, stack: Stack) {
        let size: usize = stack.iter().map(|context| 2 + context.returns.len()).sum();
        match self.stacks.entry(stack) {
            Entry::Occupied(known) => *known.into_mut() += 1,
            Entry::Vacant(_) if self.used + size > self.room => self.counts.lost += 1,
            Entry::Vacant(new) => {
                new.insert(1);
                self.used += size;
            }
        }
    }
}

pub(super) struct Sampler {
    _timer: SignalTimer,
    pc_only: bool,
    /// As last read. Every address space maps the kernel's code alike, so an old one nearly always
    /// serves to see that the hart is not idle.
    satp: u64,
    /// The hart has been seen to run in the upper half.
    high_kernel: bool,
    tally: Arc<Mutex<Tally>>,
}

impl Hart {
    pub fn is_sampled(&mut self) -> bool {
        self.sampler.is_some()
    }

    pub fn start_sampling(
        &mut self,
        period: Duration,
        pc_only: bool,
        tally: Arc<Mutex<Tally>>,
    ) -> io::Result<()> {
        signals::catch(&[TICK])?;
        let timer = SignalTimer::new(TICK)?;
        timer.set(period, period)?;
        self.sampler = Some(Box::new(Sampler {
            _timer: timer,
            pc_only,
            satp: 0,
            high_kernel: false,
            tally,
        }));
        Ok(())
    }

    pub fn stop_sampling(&mut self) {
        self.sampler = None;
    }

    /// Whether a sample is due, and what it has to read anyway shows that no `ecall` came last.
    pub(super) fn sampler_sees_no_ecall(&mut self) -> bool {
        let due = self
            .sampler
            .as_ref()
            .filter(|_| signals::any([signals::Signal::Tick]));
        due.map(|sampler| sampler.satp).is_some_and(|satp| {
            let pc = self.registers.get(Reg::Pc);
            !matches!(self.instruction_before(pc, satp), None | Some(ECALL))
        })
    }

    /// Answers the timer's signal.
    #[inline(never)]
    pub(super) fn sample(&mut self) -> Result<(), kvm::Error> {
        let Some(mut sampler) = self.sampler.take_if(|_| self.state == State::Running) else {
            return Ok(());
        };
        let result = self.sample_into(&mut sampler);
        self.sampler = Some(sampler);
        result
    }

    fn sample_into(&mut self, sampler: &mut Sampler) -> Result<(), kvm::Error> {
        let pc = self.registers.get(Reg::Pc);
        sampler.high_kernel |= is_high(pc);
        if sampler.high_kernel && !is_high(pc) && self.registers.get(Reg::Mode) == 0 {
            lock(&sampler.tally).add(vec![Context::only(pc)]);
            return Ok(());
        }
        let surely_busy = sampler.pc_only
            && !matches!(
                self.instruction_before(pc, sampler.satp),
                None | Some(WFI | ECALL)
            );
        let activity = if surely_busy {
            Activity::Busy
        } else {
            sampler.satp = self.registers.vcpu().get(RegId::SATP)?;
            self.activity(pc, sampler.satp)?
        };
        match activity {
            Activity::Idle => lock(&sampler.tally).counts.idle += 1,
            Activity::Stopped => lock(&sampler.tally).counts.stopped += 1,
            Activity::Busy => {
                let stack = match sampler.pc_only {
                    true => vec![Context::only(pc)],
                    false => self.unwind(pc, sampler.satp)?,
                };
                lock(&sampler.tally).add(stack);
            }
        }
        Ok(())
    }

    /// Where the hart is, and what a person needs to see why it stays there.
    pub fn stack(&mut self) -> Result<HartStack, kvm::Error> {
        let vcpu = self.registers.settled()?;
        let (pc, satp) = (vcpu.get(RegId::PC)?, vcpu.get(RegId::SATP)?);
        let user = vcpu.get(RegId::MODE)? == 0;
        let interrupts = user || vcpu.get(RegId::SSTATUS)? & SIE != 0;
        let trap = Trap {
            scause: vcpu.get(RegId::SCAUSE)?,
            sepc: vcpu.get(RegId::SEPC)?,
            stval: vcpu.get(RegId::STVAL)?,
        };
        let trapping = self.trap_vector()? == pc;
        let activity = self.activity(pc, satp)?;
        let started = activity != Activity::Stopped;
        Ok(HartStack {
            hart: self.index,
            activity,
            user,
            interrupts,
            trap: (started && trapping).then_some(trap),
            stack: if started {
                self.unwind(pc, satp)?
            } else {
                Stack::new()
            },
        })
    }

    /// KVM steps the pc before it lets a hart sleep, so the instruction before it is the reason.
    fn activity(&mut self, pc: u64, satp: u64) -> Result<Activity, kvm::Error> {
        Ok(match self.instruction_before(pc, satp) {
            Some(WFI) => Activity::Idle,
            // A hart that has never started has no code at its pc.
            Some(ECALL) | None if self.registers.vcpu().is_stopped()? => Activity::Stopped,
            Some(ECALL)
                if self.registers.get(Reg::A7) == HSM
                    && self.registers.get(Reg::A6) == HART_SUSPEND =>
            {
                Activity::Idle
            }
            _ => Activity::Busy,
        })
    }

    pub(super) fn instruction_before(&self, pc: u64, satp: u64) -> Option<u32> {
        let (space, at) = (self.space(satp), pc.wrapping_sub(4));
        let mut bytes = [0; 4];
        match at % 8 {
            // This is far cheaper than a copy.
            offset @ ..=4 => {
                bytes = *(space.word(at - offset).ok()? >> (8 * offset))
                    .to_le_bytes()
                    .first_chunk()?
            }
            _ => space.read(at, &mut bytes).ok()?,
        }
        Some(u32::from_le_bytes(bytes))
    }

    fn unwind(&self, pc: u64, satp: u64) -> Result<Stack, kvm::Error> {
        // The register cache holds neither, and an unfinished SBI call changes neither.
        let vcpu = self.registers.vcpu();
        Ok(unwind(self.space(satp), pc, vcpu.get(RA)?, vcpu.get(FP)?))
    }

    fn space(&self, satp: u64) -> AddressSpace<'_> {
        AddressSpace::new(&self.shared.ram.memory, satp)
    }
}
