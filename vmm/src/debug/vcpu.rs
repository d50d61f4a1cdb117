//! The half of breakpoints and stepping that runs on a vCPU's thread.

use std::sync::Arc;

use vsbi::abi::sse::{self, EventId};
use vsbi::platform::sstatus::SIE;
use vsbi::sse::{Obstacle, Origin, Progress};

use super::breakpoints::{Breakpoints, Cause, epoch};
use crate::arch::SSTATUS_FS;
use crate::arch::instruction::{self, Instruction};
use crate::arch::paging::AddressSpace;
use crate::events::{DebugEvent, VmEvent};
use crate::kvm::{self, RegId};
use crate::vcpu::{DebugHooks, Exception, Vcpu};

type Result<T = ()> = std::result::Result<T, kvm::Error>;

const CSR_SIE: u32 = 0x104;
const CSR_SATP: u32 = 0x180;
const CSR_STOPI: u32 = 0xdb0;

/// The pc, and then `x1` to `x31`: KVM's order.
pub const CORE_NAMES: [&str; 32] = [
    "pc", "ra", "sp", "gp", "tp", "t0", "t1", "t2", "s0", "s1", "a0", "a1", "a2", "a3", "a4", "a5",
    "a6", "a7", "s2", "s3", "s4", "s5", "s6", "s7", "s8", "s9", "s10", "s11", "t3", "t4", "t5",
    "t6",
];

/// What else a handler must leave as it found it. The trap CSRs matter when it interrupts trap entry.
pub const PRESERVED: [(&str, RegId); 8] = [
    ("priv", RegId::MODE),
    ("sstatus", RegId::SSTATUS),
    ("stvec", RegId::STVEC),
    ("sscratch", RegId::SSCRATCH),
    ("sepc", RegId::SEPC),
    ("scause", RegId::SCAUSE),
    ("stval", RegId::STVAL),
    ("satp", RegId::SATP),
];

/// A step in progress.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub hart: usize,
    from: u64,
    /// The bits that we cleared to keep interrupts out.
    masked: (RegId, u64),
}

/// Why a hart cannot take an event where it stands.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    Obstacle(Obstacle),
    /// The event is global, and this other hart would take it.
    Elsewhere(usize),
}

/// Has every `ebreak` exit to us from here on. One of ours holds the vCPU.
pub fn enable(vcpu: &mut Vcpu, breakpoints: Arc<Breakpoints>) -> Result {
    // The pc and the version of the patches, when an exception last had no cause.
    let mut unexplained = None;
    vcpu.debug = DebugHooks::default();
    vcpu.debug.on_breakpoint = Some(Box::new(move |vcpu| {
        let (pc, satp) = (vcpu.register(RegId::PC)?, vcpu.register(RegId::SATP)?);
        match breakpoints.cause(&AddressSpace::new(&vcpu.shared.ram.memory, satp), pc) {
            Cause::Patch { physical, epoch } => {
                vcpu.debug.held = true;
                tell(vcpu, epoch, DebugEvent::Hit { pc, physical });
            }
            // Twice in a row it is no race with us: the guest's TLB differs from its page tables.
            Cause::Gone { version }
                if unexplained.replace((pc, version)) != Some((pc, version)) => {}
            Cause::Gone { .. } | Cause::Guest => vcpu.take_trap(Exception::Breakpoint, pc)?,
        }
        Ok(true)
    }));
    vcpu.registers.vcpu().trap_breakpoints(true)
}

pub fn disable(vcpu: &mut Vcpu, step: Option<Step>) {
    let result = hold(vcpu, step).and_then(|()| vcpu.registers.vcpu().trap_breakpoints(false));
    vcpu.debug = DebugHooks::default();
    if let Err(error) = result {
        vcpu.crash(&format!("cannot leave the debugger: {error}"));
    }
}

/// Also ends the step, if it is this vCPU's.
pub fn hold(vcpu: &mut Vcpu, step: Option<Step>) -> Result {
    (vcpu.debug.held, vcpu.debug.stepping) = (true, false);
    let Some((id, bits)) = step
        .filter(|step| step.hart == vcpu.index)
        .map(|step| step.masked)
    else {
        return Ok(());
    };
    let value = vcpu.register(id)?;
    vcpu.set_register(id, value | bits)
}

fn tell(vcpu: &Vcpu, epoch: u64, event: DebugEvent) {
    let hart = vcpu.index;
    vcpu.shared
        .events
        .send(VmEvent::Debug { hart, epoch, event });
}

/// Prepares to run one instruction with no interrupt or event before it. Returns the step and the physical
/// addresses at which it may end, or nothing if it is already over.
pub fn begin_step(vcpu: &mut Vcpu, enter: bool) -> Result<Option<(Step, Vec<u64>)>> {
    let shared = vcpu.shared.clone();
    if vcpu.registers.vcpu().is_stopped()? || enter && vcpu.deliver() {
        return Ok(None);
    }
    let mut x = vcpu.core_registers()?;
    let pc = std::mem::take(&mut x[0]);
    let in_kernel = vcpu.register(RegId::MODE)? != 0;
    let space = |satp| AddressSpace::new(&shared.ram.memory, satp);
    let mut spaces = vec![space(vcpu.register(RegId::SATP)?)];
    let instruction = Instruction::fetch(&spaces[0], pc).ok();
    let mut ends = instruction::successors(spaces[0], pc, &x);
    ends.extend(Some(vcpu.trap_vector()?).filter(|&vector| vector != pc));

    let completes =
        matches!(x[17], sse::EID | sse::ALIAS_EID) && x[16] == sse::Function::Complete as u64;
    let mut mask = (RegId::SIE, u64::MAX);
    match instruction.filter(|_| in_kernel) {
        // With interrupts masked it would never wake, and it is allowed to return at once.
        Some(wfi @ Instruction::WFI) => {
            vcpu.set_register(RegId::PC, pc.wrapping_add(wfi.bytes()))?;
            return Ok(None);
        }
        Some(Instruction::SRET) => ends.push(vcpu.register(RegId::SEPC)?),
        Some(Instruction::ECALL) if completes => ends.push(vcpu.register(RegId::SEPC)?),
        other => match other.and_then(Instruction::csr) {
            // The instruction must not see the mask.
            Some((CSR_SIE | CSR_STOPI, _)) => mask = (RegId::SSTATUS, SIE),
            Some((CSR_SATP, source)) => spaces.push(space(x[source])),
            _ => {}
        },
    }
    let (id, bits) = mask;
    let old = vcpu.register(id)?;
    vcpu.set_register(id, old & !bits)?;
    vcpu.debug.stepping = true;
    let step = Step {
        hart: vcpu.index,
        from: pc,
        masked: (id, old & bits),
    };
    let translations = |&end| spaces.iter().flat_map(move |space| space.translate(end));
    Ok(Some((step, ends.iter().flat_map(translations).collect())))
}

/// Whether a step is over although it hit no breakpoint. If so, the vCPU is held.
pub fn has_stepped(vcpu: &mut Vcpu, step: Step) -> Result<bool> {
    let over = step.from != vcpu.register(RegId::PC)? || vcpu.registers.vcpu().is_stopped()?;
    vcpu.debug.held |= over;
    Ok(over)
}

/// What keeps the hart from entering `event` before its next instruction.
pub fn refusal(vcpu: &Vcpu, event: EventId) -> Option<Refusal> {
    let sse = &vcpu.shared.sse;
    let obstacle = sse.obstacle(event, vcpu.index).ok().flatten();
    let other = sse.taker(event).filter(|&hart| hart != vcpu.index);
    (obstacle.map(Refusal::Obstacle)).or(other.map(Refusal::Elsewhere))
}

/// Raises `event` on a held hart, which enters it as soon as it is released, and reports when
/// the handler has returned.
pub fn inject_here(vcpu: &mut Vcpu, event: EventId) -> Result {
    let core = (0..).map(RegId::core).zip(CORE_NAMES);
    let named = core.map(|(id, name)| (name, id)).chain(PRESERVED);
    let mut ids = Vec::from_iter(named.map(|(name, id)| (name.to_owned(), id)));
    if vcpu.register(RegId::SSTATUS)? & SSTATUS_FS != 0 {
        ids.extend((0..32).map(|index| (format!("f{index}"), RegId::float(index))));
        ids.push(("fcsr".into(), RegId::FCSR));
    }
    let read = |(name, id)| Ok((name, id, vcpu.register(id)?));
    let registers: Vec<_> = ids.into_iter().map(read).collect::<Result<_>>()?;
    // The caller has checked that the event exists.
    let Ok(raised) = vcpu.shared.sse.raise(event, vcpu.index, Origin::Host) else {
        return Ok(());
    };
    vcpu.debug.before_delivery = Some(Box::new(move |vcpu| {
        if vcpu.shared.sse.progress(raised.ticket) != Progress::Ended {
            return Ok(true);
        }
        let mut changes = Vec::new();
        for (name, id, before) in &registers {
            let after = vcpu.register(*id)?;
            if after != *before {
                changes.push(format!("{name} {before:#x} -> {after:#x}"));
            }
        }
        tell(vcpu, epoch(), DebugEvent::Returned(changes));
        Ok(false)
    }));
    Ok(())
}
