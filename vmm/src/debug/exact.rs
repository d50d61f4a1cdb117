//! `inject-sse-at`: an event just before a chosen instruction.

use std::time::{Duration, Instant};

use vsbi::abi::sse::EventId;

use super::session::{STEP_POLL, Session, unmapped};
use super::vcpu::{self, Refusal};
use crate::arch::instruction;
use crate::debug::schema::{InjectAt, InjectedAt};
use crate::events::{DebugEvent, VmEvent, describe};
use crate::machine::job::{Job, Outcome, parse_timeout, value};
use crate::machine::{Machine, Result};

/// How far back to look for the start of an instruction, in bytes. Real code needs a few.
const LOOK_BACK: u64 = 4096;

pub const WAS_RESET: &str = "the VM was reset before the command had finished";

/// Which event is to be injected, and where it may be.
#[derive(Clone, Copy, Debug)]
pub struct Injection {
    pub event: EventId,
    pub hart: Option<usize>,
}

impl Injection {
    pub fn new(machine: &Machine, event: EventId, hart: Option<usize>) -> Result<Self> {
        machine.shared.check_target(event, hart.unwrap_or(0))?;
        Ok(Self { event, hart })
    }

    pub fn allows(self, hart: usize) -> bool {
        self.hart.is_none_or(|wanted| wanted == hart)
    }

    /// Raises the event on a hart that is held at a breakpoint, or says why it cannot be taken there.
    pub fn fire(self, session: &Session, hart: usize) -> Result<Option<String>> {
        if !self.allows(hart) {
            return Ok(Some(format!("it ran only on other harts, such as {hart}")));
        }
        let refusal = session
            .shared
            .on_vcpu(hart, move |it| match vcpu::refusal(it, self.event) {
                None => vcpu::inject_here(it, self.event).map(|()| None),
                refusal => Ok(refusal),
            });
        Ok(refusal?.map(|refusal| {
            let why = match refusal {
                Refusal::Obstacle(obstacle) => describe(obstacle).1,
                Refusal::Elsewhere(other) => format!("the event would go to hart {other}"),
            };
            format!("hart {hart} ran it, but could not take the event ({why})")
        }))
    }
}

pub fn inject(machine: &mut Machine, arguments: InjectAt) -> Result<Box<dyn Job>> {
    let injection = Injection::new(machine, arguments.event.0, arguments.hart)?;
    let timeout = parse_timeout(arguments.timeout)?;
    let session = Session::open(machine, "an exact injection")?;
    let address = arguments.address;
    let (space, within) = session.locate(address, injection.hart.unwrap_or(0))?;
    let known = (arguments.function).and_then(|start| address.checked_sub(start));
    if !instruction::starts_at(&space, within, known.unwrap_or(LOOK_BACK).min(LOOK_BACK)) {
        return Err(format!(
            "{address:#x} is in the middle of an instruction; give the address of its first byte"
        )
        .into());
    }
    let physical = space.translate(within).map_err(unmapped)?;
    session.breakpoints.set([physical]);
    Ok(Box::new(Exact {
        session,
        injection,
        address,
        physical,
        wait: arguments.wait,
        since: Instant::now(),
        timeout,
        stage: Stage::Armed,
        refusal: None,
    }))
}

struct Exact {
    session: Session,
    injection: Injection,
    address: u64,
    physical: u64,
    wait: bool,
    since: Instant,
    timeout: Duration,
    stage: Stage,
    /// Why the last hart that came by was let pass.
    refusal: Option<String>,
}

#[derive(Clone, Copy)]
enum Stage {
    Armed,
    /// A hart that cannot take the event steps over the instruction. The others are held, or one
    /// of them might run it unseen.
    Passing {
        poll: Instant,
    },
    Handling {
        hart: usize,
        pc: u64,
    },
}

impl Exact {
    fn hear(
        &mut self,
        machine: &Machine,
        hart: usize,
        event: &DebugEvent,
    ) -> Result<Option<InjectedAt>> {
        match (self.stage, event) {
            (Stage::Armed, &DebugEvent::Hit { pc, .. }) => {
                self.refusal = self.injection.fire(&self.session, hart)?;
                if self.refusal.is_some() {
                    return self.pass(machine, hart).map(|()| None);
                }
                self.stage = Stage::Handling { hart, pc };
                self.session.breakpoints.remove(self.physical);
                self.session.release(hart);
                let changed = None;
                return Ok((!self.wait).then_some(InjectedAt { hart, pc, changed }));
            }
            (Stage::Passing { .. }, _) => self.rearm(machine)?,
            (Stage::Handling { pc, .. }, DebugEvent::Returned(changes)) => {
                let changed = Some(changes.clone());
                return Ok(Some(InjectedAt { hart, pc, changed }));
            }
            _ => self.session.release(hart),
        }
        Ok(None)
    }

    fn pass(&mut self, machine: &Machine, hart: usize) -> Result<()> {
        self.session.stop_all()?;
        let poll = Instant::now() + STEP_POLL;
        self.stage = Stage::Passing { poll };
        match self.session.step(hart, false)? {
            true => Ok(()),
            false => self.rearm(machine),
        }
    }

    fn rearm(&mut self, machine: &Machine) -> Result<()> {
        self.session.stop_all()?;
        self.session.breakpoints.set([self.physical]);
        self.stage = Stage::Armed;
        (0..machine.hart_count()).for_each(|hart| self.session.release(hart));
        Ok(())
    }

    fn poll(&mut self, machine: &Machine) -> Result<()> {
        if let Stage::Passing { poll } = &mut self.stage {
            *poll = Instant::now() + STEP_POLL;
            if self.session.has_stepped()? {
                return self.rearm(machine);
            }
        }
        Ok(())
    }

    fn give_up(&mut self, machine: &Machine) -> String {
        let (event, address, timeout) = (self.injection.event, self.address, self.timeout);
        let standstill = machine.explain(None).map(|(_, text)| text);
        match self.stage {
            Stage::Handling { hart, .. } => format!(
                "{event} was delivered at {address:#x} on hart {hart}, but its handler did not complete in {timeout:?}"
            ),
            _ => format!(
                "{event} was not delivered at {address:#x} in {timeout:?}, and was not raised: {}",
                (standstill.or(self.refusal.take()))
                    .unwrap_or("no hart ran that instruction".into())
            ),
        }
    }
}

impl Job for Exact {
    fn deadline(&self) -> Option<Instant> {
        let end = self.since + self.timeout;
        Some(match self.stage {
            Stage::Passing { poll } => poll.min(end),
            _ => end,
        })
    }

    fn on_deadline(&mut self, machine: &mut Machine) -> Outcome {
        if self.since.elapsed() >= self.timeout {
            return Some(Err(self.give_up(machine).into()));
        }
        self.poll(machine).err().map(Err)
    }

    fn on_event(&mut self, machine: &mut Machine, event: &VmEvent) -> Outcome {
        if let VmEvent::Reset = event {
            return Some(Err(WAS_RESET.into()));
        }
        let (hart, event) = self.session.debug_event(event)?;
        let reply = self.hear(machine, hart, event).transpose()?;
        Some(reply.and_then(value))
    }
}
