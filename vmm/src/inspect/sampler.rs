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

use super::schema::{Activity, HartSamples, HartStack, Trap};
use crate::arch::instruction::Instruction;
use crate::arch::paging::AddressSpace;
use crate::inspect::unwind::{Context, Stack, is_high, to_text, unwind};
use crate::kvm::{self, RegId};
use crate::sys::signals::Signal;
use crate::sys::sync::lock;
use crate::sys::timer::SignalTimer;
use crate::vcpu::Vcpu;
use crate::vcpu::sbi::{HART_SUSPEND, HSM};

const RA: RegId = RegId::core(1);
const FP: RegId = RegId::core(8);

/// One hart's samples since the main thread last took them.
#[derive(Default)]
pub struct SampleBuffer {
    stacks: ahash::HashMap<Stack, u64>,
    counts: HartSamples,
    /// How many addresses `stacks` holds, and may hold.
    used: usize,
    room: usize,
}

impl SampleBuffer {
    pub fn new(hart: usize, room: usize) -> Self {
        let mut buffer = Self {
            room,
            ..Self::default()
        };
        buffer.counts.hart = hart;
        buffer
    }

    /// Empties it, keeping the hart from it only for a moment.
    pub fn take(buffer: &Mutex<Self>) -> HartSamples {
        let mut buffer = lock(buffer);
        let stacks = Vec::from_iter(buffer.stacks.drain());
        let none = HartSamples {
            hart: buffer.counts.hart,
            ..HartSamples::default()
        };
        let counts = std::mem::replace(&mut buffer.counts, none);
        buffer.used = 0;
        drop(buffer);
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

struct Sampler {
    _timer: SignalTimer,
    pc_only: bool,
    /// The hart has been seen to run in the upper half.
    high_kernel: bool,
    buffer: Arc<Mutex<SampleBuffer>>,
}

/// Takes a sample at each tick, until the hook is removed.
pub fn start(
    vcpu: &mut Vcpu,
    period: Duration,
    pc_only: bool,
    buffer: Arc<Mutex<SampleBuffer>>,
) -> io::Result<()> {
    let timer = SignalTimer::new(Signal::Tick)?;
    timer.set(period, period)?;
    let mut sampler = Sampler {
        _timer: timer,
        pc_only,
        high_kernel: false,
        buffer,
    };
    vcpu.on_tick = Some(Box::new(move |vcpu| {
        sample(vcpu, &mut sampler).map(|()| true)
    }));
    Ok(())
}

fn sample(vcpu: &mut Vcpu, sampler: &mut Sampler) -> Result<(), kvm::Error> {
    let pc = vcpu.registers.get(Reg::Pc);
    sampler.high_kernel |= is_high(pc);
    if sampler.high_kernel && !is_high(pc) && vcpu.registers.get(Reg::Mode) == 0 {
        lock(&sampler.buffer).add(vec![Context::only(pc)]);
        return Ok(());
    }
    let surely_busy = sampler.pc_only
        && !matches!(
            vcpu.instruction_before(pc, vcpu.last_satp),
            None | Some(Instruction::WFI | Instruction::ECALL)
        );
    let activity = if surely_busy {
        Activity::Busy
    } else {
        vcpu.last_satp = vcpu.registers.vcpu().get(RegId::SATP)?;
        activity(vcpu, pc, vcpu.last_satp)?
    };
    match activity {
        Activity::Idle => lock(&sampler.buffer).counts.idle += 1,
        Activity::Stopped => lock(&sampler.buffer).counts.stopped += 1,
        Activity::Busy => {
            let stack = match sampler.pc_only {
                true => vec![Context::only(pc)],
                false => walk(vcpu, pc, vcpu.last_satp)?,
            };
            lock(&sampler.buffer).add(stack);
        }
    }
    Ok(())
}

/// Where the hart is, and what a person needs to see why it stays there.
pub fn stack(vcpu: &mut Vcpu) -> Result<HartStack, kvm::Error> {
    let kvm = vcpu.registers.sync_regs()?;
    let (pc, satp) = (kvm.get(RegId::PC)?, kvm.get(RegId::SATP)?);
    let user = kvm.get(RegId::MODE)? == 0;
    let interrupts = user || kvm.get(RegId::SSTATUS)? & SIE != 0;
    let trap = Trap {
        scause: kvm.get(RegId::SCAUSE)?,
        sepc: kvm.get(RegId::SEPC)?,
        stval: kvm.get(RegId::STVAL)?,
    };
    let trapping = vcpu.trap_vector()? == pc;
    let activity = activity(vcpu, pc, satp)?;
    let started = activity != Activity::Stopped;
    Ok(HartStack {
        hart: vcpu.index,
        activity,
        user,
        interrupts,
        trap: (started && trapping).then_some(trap),
        stack: if started {
            walk(vcpu, pc, satp)?
        } else {
            Stack::new()
        },
    })
}

/// KVM steps the pc before it lets a hart sleep, so the instruction before it is the reason.
fn activity(vcpu: &mut Vcpu, pc: u64, satp: u64) -> Result<Activity, kvm::Error> {
    Ok(match vcpu.instruction_before(pc, satp) {
        Some(Instruction::WFI) => Activity::Idle,
        // A hart that has never started has no code at its pc.
        Some(Instruction::ECALL) | None if vcpu.registers.vcpu().is_stopped()? => Activity::Stopped,
        Some(Instruction::ECALL)
            if vcpu.registers.get(Reg::A7) == HSM
                && vcpu.registers.get(Reg::A6) == HART_SUSPEND =>
        {
            Activity::Idle
        }
        _ => Activity::Busy,
    })
}

fn walk(vcpu: &Vcpu, pc: u64, satp: u64) -> Result<Stack, kvm::Error> {
    // The register cache holds neither, and an unfinished SBI call changes neither.
    let kvm = vcpu.registers.vcpu();
    Ok(unwind(
        AddressSpace::new(&vcpu.shared.ram.memory, satp),
        pc,
        kvm.get(RA)?,
        kvm.get(FP)?,
    ))
}
