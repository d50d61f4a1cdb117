//! `sweep-sse`: an event at every instruction of some functions, one at a time.
//!
//! All instructions that are still waiting carry a breakpoint, so the guest chooses the order and
//! those that never run share one wait. At a hit all are lifted, and the guest takes the event and
//! goes on at full speed. [`trials`] decides what a failure means.

mod trials;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::exact::{Aim, WAS_RESET};
use super::inject::parse_timeout;
use super::{Answer, Result, value};
use crate::instruction;
use crate::paging::Unmapped;
use crate::qmp::Error;
use crate::qmp::exact::{self, CodeRange, Finding, Swept, Verdict};
use crate::vm::control::Control;
use crate::vm::control::jobs::{Job, Outcome};
use crate::vm::control::lifecycle::RunState;
use crate::vm::control::meter::Meter;
use crate::vm::debug::{self, News, Session};
use crate::vm::reports::Report;
use crate::vm::state::Capture;
use trials::{End, Trials};

/// The most code in one sweep. Linux's largest functions are a tenth of it.
const MAX_BYTES: u64 = 256 << 10;
const MAX_RANGES: usize = 4096;
/// How long the guest runs undisturbed between a handler's return and the next breakpoints.
const SETTLE: Duration = Duration::from_millis(1);
/// Those are at first only this many, behind the last one: patching all each time is quadratic.
const NEARBY: usize = 8;
/// How often all are put in place, including those lifted for a hart that could not take the event.
const TICK: Duration = Duration::from_millis(20);

pub fn start(control: &mut Control, arguments: exact::Sweep) -> Result {
    let aim = Aim::new(control, arguments.event.0, arguments.hart)?;
    let timeout = parse_timeout(arguments.timeout)?;
    let meter = Meter::new(control, arguments.job_id)?;
    let session = Session::open(&control.machine, "a sweep")?;
    let mut sites = Vec::from_iter(list(&session, aim, &arguments.ranges)?);
    sites.sort_by_key(|(_, finding)| finding.address);
    let (physical, findings): (Vec<_>, _) = sites.into_iter().unzip();

    let capture = while_paused(control, |control| {
        let refused = |error| Error::new(format!("a sweep needs a snapshot: {error}"));
        let capture = control.machine.capture().map_err(refused)?;
        session.arm(physical.iter().copied());
        Ok(capture)
    })?;
    let was_paused = control.state != RunState::Running;
    if was_paused {
        // Not otherwise: it takes the waiting reports, and hits would be lost with no job to hear them.
        control.cont()?;
    }
    let now = Instant::now();
    Ok(Answer::Later(Box::new(Sweep {
        session,
        aim,
        timeout,
        capture,
        was_paused,
        indices: physical.iter().copied().zip(0..).collect(),
        physical,
        trials: Trials::new(findings, timeout),
        stage: Stage::Hunting { alive: false },
        since: now,
        tick: now + TICK,
        meter,
    })))
}

/// The instructions in `ranges`, by physical address.
fn list(session: &Session, aim: Aim, ranges: &[CodeRange]) -> Result<BTreeMap<u64, Finding>> {
    let bytes = ranges
        .iter()
        .map(|range| range.length)
        .fold(0, u64::saturating_add);
    if !(1..=MAX_BYTES).contains(&bytes) || ranges.len() > MAX_RANGES {
        return Err(Error::new(format!(
            "a sweep covers 1 to {MAX_BYTES} bytes in at most {MAX_RANGES} ranges, not {bytes} in {}",
            ranges.len()
        )));
    }
    let mut sites = BTreeMap::new();
    for &CodeRange { address, length } in ranges {
        let (space, start) = session.locate(address, aim.hart.unwrap_or(0))?;
        if !address.is_multiple_of(2) {
            return Err(Error::new(format!("no instruction starts at {address:#x}")));
        }
        let (mut offset, mut code) = (0, instruction::walk(space, start));
        while offset < length {
            let address = address.wrapping_add(offset);
            let (at, instruction) = code.next().ok_or(debug::Error::from(Unmapped(address)))?;
            let finding = Finding {
                address,
                encoding: instruction.0,
                result: Verdict::NotReached,
                desc: "no hart ran it".into(),
            };
            sites.insert(space.translate(at).map_err(debug::Error::from)?, finding);
            offset += instruction.bytes();
        }
    }
    Ok(sites)
}

/// As for a reset, the run state does not change, and so no client is told of this pause.
fn while_paused<T>(
    control: &mut Control,
    work: impl FnOnce(&mut Control) -> Result<T>,
) -> Result<T> {
    control.machine.pause().map_err(Error::new)?;
    let result = work(control);
    if control.state == RunState::Running {
        control.machine.resume().map_err(Error::new)?;
    }
    result
}

struct Sweep {
    session: Session,
    aim: Aim,
    timeout: Duration,
    capture: Capture,
    /// Then it is left just as it was found.
    was_paused: bool,
    /// Each finding's physical address, and the way back.
    physical: Vec<u64>,
    indices: BTreeMap<u64, usize>,
    trials: Trials,
    stage: Stage,
    /// When the stage began. It may last for `timeout`.
    since: Instant,
    tick: Instant,
    meter: Meter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Settling,
    /// `alive` says that a hart ran any of the swept code in the second half of the stage.
    Hunting {
        alive: bool,
    },
    Handling {
        hart: usize,
    },
}

impl Sweep {
    fn enter(&mut self, stage: Stage) {
        (self.stage, self.since) = (stage, Instant::now());
        self.tick = self.since
            + if stage == Stage::Settling {
                SETTLE
            } else {
                TICK
            };
    }

    fn seeks_life(&self) -> bool {
        self.stage == Stage::Hunting { alive: false } && self.since.elapsed() > self.timeout / 2
    }

    /// Puts breakpoints on the next so many of the waiting instructions.
    fn arm(&self, most: usize) {
        let (trial, physical) = (&self.trials.current, &self.physical);
        let last = trial.last().unwrap_or(0);
        let next = trial
            .waiting
            .range(last..)
            .chain(trial.waiting.range(..last));
        self.session
            .arm(next.take(most).map(|&index| physical[index]));
    }

    fn on_hit(&mut self, hart: usize, physical: u64) -> Result<()> {
        if self.seeks_life() && self.aim.allows(hart) {
            self.stage = Stage::Hunting { alive: true };
            self.arm(usize::MAX);
        }
        let trial = &self.trials.current;
        let wanted = (self.indices.get(&physical).copied()).filter(|index| {
            matches!(self.stage, Stage::Hunting { .. }) && trial.waiting.contains(index)
        });
        match wanted {
            Some(index) if trial.is_control => self.reach(index, Stage::Settling),
            Some(index) => match self.aim.fire(&self.session, hart)? {
                None => self.reach(index, Stage::Handling { hart }),
                Some(why) => self.trials.miss(index, why),
            },
            None => {}
        }
        self.session.lift(physical);
        self.session.release(hart);
        Ok(())
    }

    fn reach(&mut self, index: usize, stage: Stage) {
        self.trials.reach(index);
        self.session.arm([]);
        self.enter(stage);
    }

    fn on_tick(&mut self, control: &Control) -> Option<End> {
        // If we are late, the host is busy or was suspended, and has kept the guest waiting too.
        self.since += self.tick.elapsed();
        self.tick = Instant::now() + TICK;
        if control.explain(None).is_some() {
            // A guest that is kept from running has not hung.
            self.since = Instant::now();
        }
        let overdue = self.since.elapsed() >= self.timeout;
        match self.stage {
            Stage::Settling => {
                self.arm(NEARBY);
                self.enter(Stage::Hunting { alive: false });
            }
            Stage::Hunting { alive: true } if overdue => return Some(End::Alive),
            Stage::Hunting { alive: false } if overdue => return Some(End::Silent),
            Stage::Hunting { .. } if self.seeks_life() => self.session.arm(self.physical.clone()),
            Stage::Hunting { .. } => self.arm(usize::MAX),
            Stage::Handling { hart } if overdue => {
                let timeout = self.timeout;
                let desc = format!("the handler on hart {hart} did not complete in {timeout:?}");
                return Some(End::Handler((Verdict::Hung, desc)));
            }
            Stage::Handling { .. } => {}
        }
        None
    }

    fn hear(&mut self, report: &Report) -> Result<Option<End>> {
        Ok(match (self.session.news(report), report) {
            (Some((hart, &News::Hit { physical, .. })), _) => {
                self.on_hit(hart, physical)?;
                None
            }
            (Some((_, News::Returned(changes))), _) if changes.is_empty() => {
                self.enter(Stage::Settling);
                None
            }
            (Some((_, News::Returned(changes))), _) => Some(End::Handler((
                Verdict::ChangedRegisters,
                changes.join(", "),
            ))),
            (_, Report::Reset) => return Err(Error::new(WAS_RESET)),
            (_, Report::PowerOff { failure: false }) => Some(End::Finished),
            (_, Report::PowerOff { .. }) => {
                Some(End::Crashed("the guest reported a failure".into()))
            }
            (_, Report::Reboot) => Some(End::Crashed("the guest rebooted".into())),
            (_, Report::Fault(cause)) => Some(End::Crashed(cause.clone())),
            _ => None,
        })
    }

    /// Goes on from a trial, and replies after the last. `report` is what ended it, if anything did.
    fn advance(&mut self, control: &mut Control, end: End, report: Option<&Report>) -> Outcome {
        let harmed = self.trials.current.has_injected();
        let (more, spoilt) = match end {
            End::Crashed(how) if !harmed => {
                let why = format!("the guest crashes with no event injected ({how})");
                return self.reply(control, true, Some(why), report);
            }
            End::Alive => (self.trials.end(end), false),
            End::Silent => (self.trials.end(end), harmed),
            _ => (self.trials.end(end), true),
        };
        if !more {
            return self.reply(control, spoilt, None, report);
        }
        let error = self.roll_back(control, usize::MAX).err()?;
        self.reply(control, true, Some(error.desc), report)
    }

    /// Ends the sweep. A guest that is `spoilt` goes back to the snapshot.
    fn reply(
        &mut self,
        control: &mut Control,
        spoilt: bool,
        mut cut_short: Option<String>,
        report: Option<&Report>,
    ) -> Outcome {
        if self.was_paused
            && let Err(error) = control.stop()
        {
            return Some(Err(error));
        }
        if (spoilt || self.was_paused)
            && let Err(error) = self.roll_back(control, 0)
        {
            cut_short.get_or_insert(error.desc);
            // With no way back, the guest ends as it would have without us.
            report
                .into_iter()
                .for_each(|report| control.heed(report.clone()));
        }
        self.trials.abandon();
        let instructions = std::mem::take(&mut self.trials.findings);
        Some(value(Swept {
            instructions,
            cut_short,
        }))
    }

    /// Returns to the snapshot, with breakpoints on so many of the waiting instructions.
    fn roll_back(&mut self, control: &mut Control, armed: usize) -> Result<()> {
        while_paused(control, |control| {
            self.session.arm([]);
            let refused = |error| Error::new(format!("cannot return to the snapshot: {error}"));
            control.machine.roll_back(&self.capture).map_err(refused)?;
            control.machine.shared.reports().discard_halts();
            self.session.engage()?;
            self.arm(armed);
            Ok(())
        })?;
        self.enter(Stage::Hunting { alive: false });
        Ok(())
    }
}

impl Job for Sweep {
    fn deadline(&self) -> Option<Instant> {
        self.meter.deadline(self.tick)
    }

    fn on_deadline(&mut self, control: &mut Control) -> Outcome {
        if self.meter.cancelled {
            let spoilt = self.trials.current.has_injected();
            return self.reply(control, spoilt, Some("it was cancelled".into()), None);
        }
        let findings = &self.trials.findings;
        let done = findings
            .iter()
            .filter(|found| found.result != Verdict::NotReached);
        self.meter
            .show(done.count() as u64, findings.len() as u64, || None);
        let end = self.on_tick(control)?;
        self.advance(control, end, None)
    }

    fn on_report(&mut self, control: &mut Control, report: &Report) -> Outcome {
        match self.hear(report).transpose()? {
            Ok(end) => self.advance(control, end, Some(report)),
            Err(error) => Some(Err(error)),
        }
    }

    fn meter(&mut self) -> Option<&mut Meter> {
        Some(&mut self.meter)
    }

    fn survives_the_guest(&self) -> bool {
        true
    }
}
