//! `inject-sse-at`: an event just before a chosen instruction.

use std::time::{Duration, Instant};

use vsbi::abi::sse::EventId;

use super::inject::{describe, parse_timeout};
use super::{Answer, Result, value};
use crate::instruction;
use crate::qmp::Error;
use crate::qmp::exact::{InjectAt, InjectedAt};
use crate::vm::control::Control;
use crate::vm::control::jobs::{Job, Outcome};
use crate::vm::debug::{self, News, POKE, Session};
use crate::vm::hart::Refusal;
use crate::vm::reports::Report;

/// How far back to look for the start of an instruction, in bytes. Real code needs a few.
const LOOK_BACK: u64 = 4096;

pub const WAS_RESET: &str = "the VM was reset before the command had finished";

/// Which event is to be injected, and where it may be.
#[derive(Clone, Copy, Debug)]
pub struct Aim {
    pub event: EventId,
    pub hart: Option<usize>,
}

impl Aim {
    pub fn new(control: &Control, event: EventId, hart: Option<usize>) -> Result<Self> {
        control.check_target(event, hart.unwrap_or(0))?;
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
            .on_hart(hart, move |hart| match hart.refusal(self.event) {
                None => hart.inject_here(self.event).map(|()| None),
                refusal => Ok(refusal),
            });
        Ok(refusal.map_err(Error::new)?.map(|refusal| {
            let why = match refusal {
                Refusal::Obstacle(obstacle) => describe(obstacle).1,
                Refusal::Elsewhere(other) => format!("the event would go to hart {other}"),
            };
            format!("hart {hart} ran it, but could not take the event ({why})")
        }))
    }
}

pub fn inject(control: &mut Control, arguments: InjectAt) -> Result {
    let aim = Aim::new(control, arguments.event.0, arguments.hart)?;
    let timeout = parse_timeout(arguments.timeout)?;
    let session = Session::open(&control.machine, "an exact injection")?;
    let address = arguments.address;
    let (space, within) = session.locate(address, aim.hart.unwrap_or(0))?;
    let known = (arguments.function).and_then(|start| address.checked_sub(start));
    if !instruction::starts_at(&space, within, known.unwrap_or(LOOK_BACK).min(LOOK_BACK)) {
        return Err(Error::new(format!(
            "{address:#x} is in the middle of an instruction; give the address of its first byte"
        )));
    }
    let physical = space.translate(within).map_err(debug::Error::from)?;
    session.arm([physical]);
    Ok(Answer::Later(Box::new(Exact {
        session,
        aim,
        address,
        physical,
        wait: arguments.wait,
        since: Instant::now(),
        timeout,
        stage: Stage::Armed,
        refusal: None,
    })))
}

struct Exact {
    session: Session,
    aim: Aim,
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
        hart: usize,
        poke: Instant,
    },
    Handling {
        hart: usize,
        pc: u64,
    },
}

impl Exact {
    fn hear(&mut self, control: &Control, hart: usize, news: &News) -> Result<Option<InjectedAt>> {
        match (self.stage, news) {
            (Stage::Armed, &News::Hit { pc, .. }) => {
                self.refusal = self.aim.fire(&self.session, hart)?;
                if self.refusal.is_some() {
                    return self.pass(control, hart).map(|()| None);
                }
                self.stage = Stage::Handling { hart, pc };
                self.session.lift(self.physical);
                self.session.release(hart);
                let changed = None;
                return Ok((!self.wait).then_some(InjectedAt { hart, pc, changed }));
            }
            (Stage::Passing { .. }, _) => self.rearm(control)?,
            (Stage::Handling { pc, .. }, News::Returned(changes)) => {
                let changed = Some(changes.clone());
                return Ok(Some(InjectedAt { hart, pc, changed }));
            }
            _ => self.session.release(hart),
        }
        Ok(None)
    }

    fn pass(&mut self, control: &Control, hart: usize) -> Result<()> {
        self.session.gather()?;
        let poke = Instant::now() + POKE;
        self.stage = Stage::Passing { hart, poke };
        match self.session.step(hart, false)? {
            true => Ok(()),
            false => self.rearm(control),
        }
    }

    fn rearm(&mut self, control: &Control) -> Result<()> {
        self.session.gather()?;
        self.session.arm([self.physical]);
        self.stage = Stage::Armed;
        (0..control.machine.hart_count()).for_each(|hart| self.session.release(hart));
        Ok(())
    }

    fn poke(&mut self, control: &Control) -> Result<()> {
        if let Stage::Passing { hart, poke } = &mut self.stage {
            *poke = Instant::now() + POKE;
            if self.session.has_stepped(*hart)? {
                return self.rearm(control);
            }
        }
        Ok(())
    }

    fn give_up(&mut self, control: &Control) -> Error {
        let (event, address, timeout) = (self.aim.event, self.address, self.timeout);
        let standstill = control.explain(None).map(|(_, text)| text);
        Error::new(match self.stage {
            Stage::Handling { hart, .. } => format!(
                "{event} was delivered at {address:#x} on hart {hart}, but its handler did not complete in {timeout:?}"
            ),
            _ => format!(
                "{event} was not delivered at {address:#x} in {timeout:?}, and was not raised: {}",
                (standstill.or(self.refusal.take()))
                    .unwrap_or("no hart ran that instruction".into())
            ),
        })
    }
}

impl Job for Exact {
    fn deadline(&self) -> Option<Instant> {
        let end = self.since + self.timeout;
        Some(match self.stage {
            Stage::Passing { poke, .. } => poke.min(end),
            _ => end,
        })
    }

    fn on_deadline(&mut self, control: &mut Control) -> Outcome {
        if self.since.elapsed() >= self.timeout {
            return Some(Err(self.give_up(control)));
        }
        self.poke(control).err().map(Err)
    }

    fn on_report(&mut self, control: &mut Control, report: &Report) -> Outcome {
        if let Report::Reset = report {
            return Some(Err(Error::new(WAS_RESET)));
        }
        let (hart, news) = self.session.news(report)?;
        let reply = self.hear(control, hart, news).transpose()?;
        Some(reply.and_then(value))
    }
}
