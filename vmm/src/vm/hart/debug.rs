//! A hart's half of breakpoints and stepping. The other half is in `vm::debug`.

use vsbi::abi::sse::{self, EventId};
use vsbi::platform::sstatus::SIE;
use vsbi::sse::{Obstacle, Origin, Progress, Ticket};

use super::trap::Exception;
use super::{Hart, State};
use crate::instruction::{self, Instruction};
use crate::paging::AddressSpace;
use crate::vm::debug::{Cause, News};
use crate::vm::kvm::{self, RegId};
use crate::vm::reports::Report;

type Result<T = ()> = std::result::Result<T, kvm::Error>;

const CSR_SIE: u32 = 0x104;
const CSR_SATP: u32 = 0x180;
const CSR_STOPI: u32 = 0xdb0;
pub const SSTATUS_FS: u64 = 3 << 13;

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

#[derive(Debug, Default)]
pub(super) struct Debug {
    /// Serves requests, and does not run the guest.
    pub held: bool,
    step: Option<Step>,
    watched: Option<Watched>,
    /// The pc and the version of the patches, when a breakpoint exception last had no cause.
    unexplained: Option<(u64, u64)>,
}

impl Debug {
    pub fn awaits_return(&self) -> bool {
        self.watched.is_some()
    }
}

#[derive(Debug)]
struct Step {
    from: u64,
    /// The bits that we cleared to keep interrupts out.
    masked: (RegId, u64),
}

/// An injected event, and the registers that its handler has to come back with.
#[derive(Debug)]
struct Watched {
    ticket: Ticket,
    registers: Vec<(String, RegId, u64)>,
}

/// Why a hart cannot take an event where it stands.
#[derive(Clone, Copy, Debug)]
pub enum Refusal {
    Obstacle(Obstacle),
    /// The event is global, and this other hart would take it.
    Elsewhere(usize),
}

impl Hart {
    pub fn register(&mut self, id: RegId) -> Result<u64> {
        self.registers.settled()?.get(id)
    }

    pub fn set_register(&mut self, id: RegId, value: u64) -> Result {
        self.registers.settled()?.set(id, value)
    }

    /// In the order of [`CORE_NAMES`].
    pub fn core_registers(&mut self) -> Result<[u64; 32]> {
        let mut values = [0; 32];
        for (value, index) in values.iter_mut().zip(0..) {
            *value = self.register(RegId::core(index))?;
        }
        Ok(values)
    }

    /// Whether it stands still after a crash or a power-off of its own. Ask while the VM runs.
    pub fn has_halted(&mut self) -> bool {
        self.state != State::Running
    }

    /// Has every `ebreak` exit to us from here on.
    pub fn engage(&mut self) -> Result {
        self.debug = Debug::default();
        self.registers.vcpu().trap_breakpoints(true)
    }

    pub fn disengage(&mut self) {
        let result = self.end_step();
        self.debug = Debug::default();
        if let Err(error) = result.and_then(|()| self.registers.vcpu().trap_breakpoints(false)) {
            self.crash(&format!("cannot leave the debugger: {error}"));
        }
    }

    pub fn hold(&mut self) -> Result {
        self.debug.held = true;
        self.end_step()
    }

    pub fn release(&mut self) {
        self.debug.held = false;
    }

    /// Serves the exit for an `ebreak`.
    #[cold]
    pub(super) fn on_breakpoint(&mut self) -> Result {
        let (pc, satp) = (self.register(RegId::PC)?, self.register(RegId::SATP)?);
        let space = AddressSpace::new(&self.shared.ram.memory, satp);
        match self.shared.breakpoints.cause(&space, pc) {
            Cause::Patch { physical, epoch } => {
                self.debug.held = true;
                self.tell(epoch, News::Hit { pc, physical });
                Ok(())
            }
            // Twice in a row it is no race with us: the guest's TLB differs from its page tables.
            Cause::Gone { version }
                if self.debug.unexplained.replace((pc, version)) != Some((pc, version)) =>
            {
                Ok(())
            }
            Cause::Gone { .. } | Cause::Guest => self.take_trap(Exception::Breakpoint, pc),
        }
    }

    fn tell(&self, epoch: u64, news: News) {
        let hart = self.index;
        let report = Report::Debug { hart, epoch, news };
        self.shared.reports().send(report);
    }

    /// Prepares to run one instruction with no interrupt or event before it. Returns the physical
    /// addresses at which that may end, or nothing if the step is already over.
    pub fn begin_step(&mut self, enter: bool) -> Result<Option<Vec<u64>>> {
        let shared = self.shared.clone();
        if self.registers.vcpu().is_stopped()? || enter && self.deliver() {
            return Ok(None);
        }
        let mut x = self.core_registers()?;
        let pc = std::mem::take(&mut x[0]);
        let in_kernel = self.register(RegId::MODE)? != 0;
        let space = |satp| AddressSpace::new(&shared.ram.memory, satp);
        let mut spaces = vec![space(self.register(RegId::SATP)?)];
        let instruction = Instruction::fetch(&spaces[0], pc).ok();
        let mut ends = instruction::successors(spaces[0], pc, &x);
        ends.extend(Some(self.trap_vector()?).filter(|&vector| vector != pc));

        let completes =
            matches!(x[17], sse::EID | sse::ALIAS_EID) && x[16] == sse::Function::Complete as u64;
        let mut mask = (RegId::SIE, u64::MAX);
        match instruction.filter(|_| in_kernel) {
            // With interrupts masked it would never wake, and it is allowed to return at once.
            Some(wfi @ Instruction::WFI) => {
                self.set_register(RegId::PC, pc.wrapping_add(wfi.bytes()))?;
                return Ok(None);
            }
            Some(Instruction::SRET) => ends.push(self.register(RegId::SEPC)?),
            Some(Instruction::ECALL) if completes => ends.push(self.register(RegId::SEPC)?),
            other => match other.and_then(Instruction::csr) {
                // The instruction must not see the mask.
                Some((CSR_SIE | CSR_STOPI, _)) => mask = (RegId::SSTATUS, SIE),
                Some((CSR_SATP, source)) => spaces.push(space(x[source])),
                _ => {}
            },
        }
        let (id, bits) = mask;
        let old = self.register(id)?;
        self.set_register(id, old & !bits)?;
        self.debug.step = Some(Step {
            from: pc,
            masked: (id, old & bits),
        });
        let translations = |&end| spaces.iter().flat_map(move |space| space.translate(end));
        Ok(Some(ends.iter().flat_map(translations).collect()))
    }

    /// Whether a step is over although it hit no breakpoint. If so, the hart is held.
    pub fn has_stepped(&mut self) -> Result<bool> {
        let from = self.debug.step.as_ref().map(|step| step.from);
        let over = from != Some(self.register(RegId::PC)?) || self.registers.vcpu().is_stopped()?;
        self.debug.held |= over;
        Ok(over)
    }

    fn end_step(&mut self) -> Result {
        let Some(Step {
            masked: (id, bits), ..
        }) = self.debug.step.take()
        else {
            return Ok(());
        };
        let value = self.register(id)?;
        self.set_register(id, value | bits)
    }

    /// What keeps the hart from entering `event` before its next instruction.
    pub fn refusal(&self, event: EventId) -> Option<Refusal> {
        let sse = &self.shared.sse;
        let obstacle = sse.obstacle(event, self.index).ok().flatten();
        let other = sse.taker(event).filter(|&hart| hart != self.index);
        (obstacle.map(Refusal::Obstacle)).or(other.map(Refusal::Elsewhere))
    }

    /// Raises `event` on a held hart, which enters it as soon as it is released, and reports when
    /// the handler has returned.
    pub fn inject_here(&mut self, event: EventId) -> Result {
        let core = (0..).map(RegId::core).zip(CORE_NAMES);
        let named = core.map(|(id, name)| (name, id)).chain(PRESERVED);
        let mut ids = Vec::from_iter(named.map(|(name, id)| (name.to_owned(), id)));
        if self.register(RegId::SSTATUS)? & SSTATUS_FS != 0 {
            ids.extend((0..32).map(|index| (format!("f{index}"), RegId::float(index))));
            ids.push(("fcsr".into(), RegId::FCSR));
        }
        let read = |(name, id)| Ok((name, id, self.register(id)?));
        let registers = ids.into_iter().map(read).collect::<Result<_>>()?;
        // The caller has checked that the event exists.
        let raised = self.shared.sse.raise(event, self.index, Origin::Host).ok();
        self.debug.watched = raised.map(|raised| Watched {
            ticket: raised.ticket,
            registers,
        });
        Ok(())
    }

    /// Asked at the delivery point, which a hart passes right after every completion.
    #[inline]
    pub(super) fn may_deliver(&mut self) -> Result<bool> {
        if self.debug.awaits_return() {
            self.look_for_return()?;
        }
        Ok(self.debug.step.is_none())
    }

    #[cold]
    fn look_for_return(&mut self) -> Result {
        let sse = &self.shared.sse;
        let is_over = |watched: &mut Watched| sse.progress(watched.ticket) == Progress::Ended;
        let Some(watched) = self.debug.watched.take_if(is_over) else {
            return Ok(());
        };
        let mut changes = Vec::new();
        for (name, id, before) in watched.registers {
            let after = self.register(id)?;
            if after != before {
                changes.push(format!("{name} {before:#x} -> {after:#x}"));
            }
        }
        self.tell(self.shared.breakpoints.epoch(), News::Returned(changes));
        Ok(())
    }
}
