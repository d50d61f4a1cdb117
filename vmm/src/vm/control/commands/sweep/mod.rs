//! `sweep-sse`: an event at every instruction of some functions, one at a time.
//!
//! All instructions that are still waiting carry a breakpoint, so the guest chooses the order and
//! those that never run share one wait. At a hit all are lifted, and the guest takes the event and
//! goes on at full speed. [`trials`] decides what a failure means.
//! [`checkpoint`] is the way back after one, and [`ending`] leaves the VM in order.

mod checkpoint;
mod ending;
mod trials;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::exact::{Aim, WAS_RESET};
use super::inject::parse_timeout;
use super::{Answer, Result};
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
use checkpoint::Checkpoint;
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
    if control.state != RunState::Running {
        // A hart may have halted as the pause came.
        control.take_reports();
    }
    let session = Session::open(&control.machine, "a sweep")?;
    let mut sites = Vec::from_iter(list(&session, aim, &arguments.ranges)?);
    sites.sort_by_key(|(_, finding)| finding.address);
    let (physical, findings): (Vec<_>, _) = sites.into_iter().unzip();

    let checkpoint = Checkpoint::begin(control)?;
    let now = Instant::now();
    Ok(Answer::Later(Box::new(Sweep {
        session,
        aim,
        timeout,
        checkpoint,
        indices: physical.iter().copied().zip(0..).collect(),
        physical,
        trials: Trials::new(findings, timeout),
        stage: Stage::Capturing,
        since: now,
        tick: now,
        meter,
        reply: Ok(Swept::default()),
        last_miss: None,
        halt: None,
        has_client: true,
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

struct Sweep {
    session: Session,
    aim: Aim,
    timeout: Duration,
    checkpoint: Checkpoint,
    /// Each finding's physical address, and the way back.
    physical: Vec<u64>,
    indices: BTreeMap<u64, usize>,
    trials: Trials,
    stage: Stage,
    /// When the stage began. It may last for `timeout`.
    since: Instant,
    tick: Instant,
    meter: Meter,
    /// What is known of the reply so far.
    reply: Result<Swept>,
    /// Why a hart last ran an instruction and could not take the event.
    last_miss: Option<String>,
    /// An end of the guest that no roll-back has undone. The loop hears of it after the reply.
    halt: Option<Report>,
    has_client: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Capturing,
    Settling,
    /// `alive` says that a hart ran any of the swept code in the second half of the stage.
    Hunting {
        alive: bool,
    },
    Handling {
        hart: usize,
    },
    Releasing,
}

impl Sweep {
    fn enter(&mut self, stage: Stage) {
        (self.stage, self.since) = (stage, Instant::now());
        self.tick = self.since
            + match stage {
                Stage::Capturing | Stage::Releasing => Duration::ZERO,
                Stage::Settling => SETTLE,
                _ => TICK,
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
                Some(why) => {
                    self.last_miss = Some(why.clone());
                    self.trials.miss(index, why);
                }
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
            Stage::Handling { .. } | Stage::Capturing | Stage::Releasing => {}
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
            (_, Report::PowerOff { failure: false }) => Some(End::Finished),
            (_, Report::PowerOff { .. }) => {
                Some(End::Crashed("the guest reported a failure".into()))
            }
            (_, Report::Reboot) => Some(End::Crashed("the guest rebooted".into())),
            (_, Report::Fault(cause)) => Some(End::Crashed(cause.clone())),
            _ => None,
        })
    }

    /// Goes on from a trial that has ended, to the next or to the sweep's end.
    fn advance(&mut self, control: &mut Control, end: End) -> Result<()> {
        let harmed = self.trials.current.has_injected();
        let (more, spoilt) = match end {
            End::Crashed(how) if !harmed => {
                self.cut_short(format!("the guest crashes with no event injected ({how})"));
                (false, true)
            }
            End::Alive => (self.trials.end(end), false),
            End::Silent => (self.trials.end(end), harmed),
            _ => (self.trials.end(end), true),
        };
        if !more {
            self.end(control, spoilt);
            return Ok(());
        }
        self.roll_back(control)?;
        self.begin_trial(control)
    }

    /// Lets a VM that is held at the snapshot run into the waiting instructions.
    fn begin_trial(&mut self, control: &mut Control) -> Result<()> {
        self.session.engage()?;
        self.arm(usize::MAX);
        self.enter(Stage::Hunting { alive: false });
        control.release_hold()
    }

    /// Leaves the VM held.
    fn roll_back(&mut self, control: &mut Control) -> Result<()> {
        control.hold()?;
        self.session.arm([]);
        // A guest that has not run yet has nothing to undo.
        if self.stage != Stage::Capturing {
            self.checkpoint.roll_back(control)?;
            self.halt = None;
        }
        Ok(())
    }

    /// What is due at a tick, until the sweep ends.
    fn step(&mut self, control: &mut Control) -> Result<()> {
        if self.meter.cancelled {
            return Err(Error::new("it was cancelled"));
        }
        if self.stage == Stage::Capturing {
            if self.checkpoint.advance(control)? {
                self.begin_trial(control)?;
            }
            return Ok(());
        }
        self.checkpoint.check_memory()?;
        self.on_tick(control)
            .map_or(Ok(()), |end| self.advance(control, end))
    }
}

impl Job for Sweep {
    fn deadline(&self) -> Option<Instant> {
        self.meter.deadline(self.tick)
    }

    fn on_deadline(&mut self, control: &mut Control) -> Outcome {
        let findings = &self.trials.findings;
        let done = findings
            .iter()
            .filter(|found| found.result != Verdict::NotReached);
        self.meter
            .show(done.count() as u64, findings.len() as u64, || None);
        if self.stage == Stage::Releasing {
            return self.release(control);
        }
        let step = self.step(control);
        self.after(control, step)
    }

    fn on_report(&mut self, control: &mut Control, report: &Report) -> Outcome {
        if report.halts() {
            self.halt.get_or_insert_with(|| report.clone());
        } else if let Report::Reset = report {
            self.halt = None;
        }
        let step = match (self.stage, report) {
            (Stage::Releasing, _) => Ok(()),
            (_, Report::Reset) => {
                self.reply = Err(Error::new(WAS_RESET));
                Err(Error::new(WAS_RESET))
            }
            (Stage::Capturing, _) if report.halts() => Err(Error::new("the guest has ended")),
            (Stage::Capturing, _) => Ok(()),
            _ => (self.hear(report))
                .and_then(|end| end.map_or(Ok(()), |end| self.advance(control, end))),
        };
        self.after(control, step)
    }

    fn meter(&mut self) -> Option<&mut Meter> {
        Some(&mut self.meter)
    }

    fn survives_the_guest(&self) -> bool {
        true
    }

    fn outlives_its_client(&mut self) -> bool {
        (self.meter.cancelled, self.has_client) = (true, false);
        true
    }
}
