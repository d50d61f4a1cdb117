//! `sweep-sse`: an event at every instruction of some functions, one at a time.
//!
//! All instructions that are still waiting carry a breakpoint, so the guest chooses the order and
//! those that never run share one wait. At a hit all are removed, and the guest takes the event and
//! goes on at full speed. [`trials`] decides what a failure means.

mod ending;
mod trials;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use self::trials::{End, Trials};
use super::exact::{Injection, WAS_RESET};
use super::session::{Session, unmapped};
use crate::arch::instruction;
use crate::arch::paging::Unmapped;
use crate::debug::schema::{self, CodeRange, Finding, Swept, Verdict};
use crate::events::{DebugEvent, VmEvent};
use crate::machine::job::{Job, JobProgress, Outcome, parse_timeout};
use crate::machine::{Machine, Result};
use crate::snapshot::Checkpoint;

/// The most code in one sweep. Linux's largest functions are a tenth of it.
const MAX_BYTES: u64 = 256 << 10;
const MAX_RANGES: usize = 4096;
/// How long the guest runs undisturbed between a handler's return and the next breakpoints.
const SETTLE: Duration = Duration::from_millis(1);
/// Those are at first only this many, behind the last one: patching all each time is quadratic.
const NEARBY: usize = 8;
/// How often all are put in place, including those removed for a hart that could not take the event.
const TICK: Duration = Duration::from_millis(20);

pub fn start(machine: &mut Machine, arguments: schema::Sweep) -> Result<Box<dyn Job>> {
    let injection = Injection::new(machine, arguments.event.0, arguments.hart)?;
    let timeout = parse_timeout(arguments.timeout)?;
    let session = Session::open(machine, "a sweep")?;
    let mut sites = Vec::from_iter(list(&session, injection, &arguments.ranges)?);
    sites.sort_by_key(|(_, finding)| finding.address);
    let (physical, findings): (Vec<_>, _) = sites.into_iter().unzip();

    let was_paused = !machine.status().is_running();
    machine.status().check_resumable()?;
    machine.set_held(true)?;
    let checkpoint = Checkpoint::begin(machine).or_else(|error| {
        machine.set_held(false)?;
        Result::Err(format!("a sweep needs a snapshot: {error}").into())
    })?;
    // Clients see the VM run, although it is held until the checkpoint is complete.
    machine.cont()?;
    let now = Instant::now();
    Ok(Box::new(Sweep {
        session,
        injection,
        timeout,
        checkpoint,
        indices: physical.iter().copied().zip(0..).collect(),
        physical,
        trials: Trials::new(findings, timeout),
        stage: Stage::Capturing,
        since: now,
        tick: now,
        was_paused,
        cancelled: false,
        reply: Ok(Swept::default()),
        last_miss: None,
        halt: None,
        has_client: true,
    }))
}

/// The instructions in `ranges`, by physical address.
fn list(
    session: &Session,
    injection: Injection,
    ranges: &[CodeRange],
) -> Result<BTreeMap<u64, Finding>> {
    let bytes = ranges
        .iter()
        .map(|range| range.length)
        .fold(0, u64::saturating_add);
    if !(1..=MAX_BYTES).contains(&bytes) || ranges.len() > MAX_RANGES {
        return Err(format!(
            "a sweep covers 1 to {MAX_BYTES} bytes in at most {MAX_RANGES} ranges, not {bytes} in {}",
            ranges.len()
        ).into());
    }
    let mut sites = BTreeMap::new();
    for &CodeRange { address, length } in ranges {
        let (space, start) = session.locate(address, injection.hart.unwrap_or(0))?;
        if !address.is_multiple_of(2) {
            return Err(format!("no instruction starts at {address:#x}").into());
        }
        let (mut offset, mut code) = (0, instruction::walk(space, start));
        while offset < length {
            let address = address.wrapping_add(offset);
            let (at, instruction) = code.next().ok_or(unmapped(Unmapped(address)))?;
            let finding = Finding {
                address,
                encoding: instruction.0,
                result: Verdict::NotReached,
                desc: "no hart ran it".into(),
            };
            sites.insert(space.translate(at).map_err(unmapped)?, finding);
            offset += instruction.bytes();
        }
    }
    Ok(sites)
}

struct Sweep {
    session: Session,
    injection: Injection,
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
    /// Then the VM is left just as it was found.
    was_paused: bool,
    cancelled: bool,
    /// What is known of the reply so far.
    reply: Result<Swept>,
    /// Why a hart last ran an instruction and could not take the event.
    last_miss: Option<String>,
    /// An end of the guest that no roll-back has undone. The loop hears of it after the reply.
    halt: Option<VmEvent>,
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
    fn set_breakpoints(&self, most: usize) {
        let (trial, physical) = (&self.trials.current, &self.physical);
        let last = trial.last().unwrap_or(0);
        let next = trial
            .waiting
            .range(last..)
            .chain(trial.waiting.range(..last));
        self.session
            .breakpoints
            .set(next.take(most).map(|&index| physical[index]));
    }

    fn on_hit(&mut self, hart: usize, physical: u64) -> Result<()> {
        if self.seeks_life() && self.injection.allows(hart) {
            self.stage = Stage::Hunting { alive: true };
            self.set_breakpoints(usize::MAX);
        }
        let trial = &self.trials.current;
        let wanted = (self.indices.get(&physical).copied()).filter(|index| {
            matches!(self.stage, Stage::Hunting { .. }) && trial.waiting.contains(index)
        });
        match wanted {
            Some(index) if trial.is_control => self.reach(index, Stage::Settling),
            Some(index) => match self.injection.fire(&self.session, hart)? {
                None => self.reach(index, Stage::Handling { hart }),
                Some(why) => {
                    self.last_miss = Some(why.clone());
                    self.trials.miss(index, why);
                }
            },
            None => {}
        }
        self.session.breakpoints.remove(physical);
        self.session.release(hart);
        Ok(())
    }

    fn reach(&mut self, index: usize, stage: Stage) {
        self.trials.reach(index);
        self.session.breakpoints.set([]);
        self.enter(stage);
    }

    fn on_tick(&mut self, machine: &Machine) -> Option<End> {
        // If we are late, the host is busy or was suspended, and has kept the guest waiting too.
        self.since += self.tick.elapsed();
        self.tick = Instant::now() + TICK;
        if machine.explain(None).is_some() {
            // A guest that is kept from running has not hung.
            self.since = Instant::now();
        }
        let overdue = self.since.elapsed() >= self.timeout;
        match self.stage {
            Stage::Settling => {
                self.set_breakpoints(NEARBY);
                self.enter(Stage::Hunting { alive: false });
            }
            Stage::Hunting { alive: true } if overdue => return Some(End::Alive),
            Stage::Hunting { alive: false } if overdue => return Some(End::Silent),
            Stage::Hunting { .. } if self.seeks_life() => {
                self.session.breakpoints.set(self.physical.clone())
            }
            Stage::Hunting { .. } => self.set_breakpoints(usize::MAX),
            Stage::Handling { hart } if overdue => {
                let timeout = self.timeout;
                let desc = format!("the handler on hart {hart} did not complete in {timeout:?}");
                return Some(End::Handler((Verdict::Hung, desc)));
            }
            Stage::Handling { .. } | Stage::Capturing | Stage::Releasing => {}
        }
        None
    }

    fn hear(&mut self, event: &VmEvent) -> Result<Option<End>> {
        Ok(match (self.session.debug_event(event), event) {
            (Some((hart, &DebugEvent::Hit { physical, .. })), _) => {
                self.on_hit(hart, physical)?;
                None
            }
            (Some((_, DebugEvent::Returned(changes))), _) if changes.is_empty() => {
                self.enter(Stage::Settling);
                None
            }
            (Some((_, DebugEvent::Returned(changes))), _) => Some(End::Handler((
                Verdict::ChangedRegisters,
                changes.join(", "),
            ))),
            (_, VmEvent::PowerOff { failure: false }) => Some(End::Finished),
            (_, VmEvent::PowerOff { .. }) => {
                Some(End::Crashed("the guest reported a failure".into()))
            }
            (_, VmEvent::Reboot) => Some(End::Crashed("the guest rebooted".into())),
            (_, VmEvent::Fault(cause)) => Some(End::Crashed(cause.clone())),
            _ => None,
        })
    }

    /// Goes on from a trial that has ended, to the next or to the sweep's end.
    fn advance(&mut self, machine: &mut Machine, end: End) -> Result<()> {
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
            self.end(machine, spoilt);
            return Ok(());
        }
        self.roll_back(machine)?;
        self.begin_trial(machine)
    }

    /// Lets a VM that is held at the snapshot run into the waiting instructions.
    fn begin_trial(&mut self, machine: &mut Machine) -> Result<()> {
        self.session.enable_guest_debug()?;
        self.set_breakpoints(usize::MAX);
        self.enter(Stage::Hunting { alive: false });
        machine.set_held(false)
    }

    /// Leaves the VM held.
    fn roll_back(&mut self, machine: &mut Machine) -> Result<()> {
        machine.set_held(true)?;
        self.session.breakpoints.set([]);
        // A guest that has not run yet has nothing to undo.
        if self.stage != Stage::Capturing {
            self.checkpoint.roll_back(machine)?;
            self.halt = None;
        }
        Ok(())
    }

    /// What is due at a tick, until the sweep ends.
    fn step(&mut self, machine: &mut Machine) -> Result<()> {
        if self.cancelled {
            return Err("it was cancelled".into());
        }
        if self.stage == Stage::Capturing {
            let is_complete = self.checkpoint.advance(machine)?;
            return if is_complete {
                self.begin_trial(machine)
            } else {
                Ok(())
            };
        }
        self.checkpoint.check_memory(0)?;
        self.on_tick(machine)
            .map_or(Ok(()), |end| self.advance(machine, end))
    }
}

impl Job for Sweep {
    fn deadline(&self) -> Option<Instant> {
        Some(self.tick)
    }

    fn on_deadline(&mut self, machine: &mut Machine) -> Outcome {
        if self.stage == Stage::Releasing {
            return self.release(machine);
        }
        let step = self.step(machine);
        self.after(machine, step)
    }

    fn on_event(&mut self, machine: &mut Machine, event: &VmEvent) -> Outcome {
        if event.halts() {
            self.halt.get_or_insert_with(|| event.clone());
        } else if let VmEvent::Reset = event {
            self.halt = None;
        }
        let step = match (self.stage, event) {
            (Stage::Releasing, _) => Ok(()),
            (_, VmEvent::Reset) => {
                self.reply = Err(WAS_RESET.into());
                Err(WAS_RESET.into())
            }
            (Stage::Capturing, _) if event.halts() => Err("the guest has ended".into()),
            (Stage::Capturing, _) => Ok(()),
            _ => (self.hear(event))
                .and_then(|end| end.map_or(Ok(()), |end| self.advance(machine, end))),
        };
        self.after(machine, step)
    }

    fn progress(&mut self) -> JobProgress {
        let findings = &self.trials.findings;
        let done = findings
            .iter()
            .filter(|found| found.result != Verdict::NotReached);
        JobProgress::new(done.count() as u64, findings.len() as u64)
    }

    fn cancel(&mut self) {
        self.cancelled = true;
    }

    fn survives_the_guest(&self) -> bool {
        true
    }

    fn outlives_its_client(&mut self) -> bool {
        self.has_client = false;
        true
    }
}
