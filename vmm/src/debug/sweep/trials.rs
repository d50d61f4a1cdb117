//! Which instructions to try next, and which to blame.
//!
//! A trial starts from the snapshot, injects at its instructions in whatever order the guest reaches
//! them, and then watches the guest for a while. A guest may fail long after the event that hurt it,
//! so a failure only makes suspects of the recent instructions. The last of them is tried alone,
//! and then, if it is innocent, the others by halves.

use std::collections::BTreeSet;
use std::mem::take;
use std::time::{Duration, Instant};

use crate::debug::schema::{Finding, Verdict};

type Failure = (Verdict, String);

/// How a trial ended.
#[derive(Clone, Debug)]
pub enum End {
    /// The guest went on running the swept code.
    Alive,
    /// It stopped doing so, which is a hang unless it does that anyway.
    Silent,
    /// It powered off, and reported no failure.
    Finished,
    Crashed(String),
    /// The handler of the last event did this.
    Handler(Failure),
}

#[derive(Debug, Default)]
pub struct Trial {
    /// The instructions that are yet to be reached, as indices of the findings.
    pub waiting: BTreeSet<usize>,
    /// Only goes through the motions, to see whether the guest falls silent with no event.
    pub is_control: bool,
    reached: Vec<(usize, Instant)>,
    /// The suspects that remain if this trial passes.
    others: Vec<usize>,
}

impl Trial {
    fn of(instructions: &[usize]) -> Self {
        let waiting = instructions.iter().copied().collect();
        Self {
            waiting,
            ..Self::default()
        }
    }

    pub fn last(&self) -> Option<usize> {
        self.reached.last().map(|&(index, _)| index)
    }

    pub fn has_injected(&self) -> bool {
        !self.is_control && !self.reached.is_empty()
    }
}

#[derive(Debug)]
pub struct Trials {
    pub findings: Vec<Finding>,
    pub current: Trial,
    /// How long the guest has to outlive an event for that to be beyond suspicion.
    watch: Duration,
    /// The trials of suspects, next one last. They come before `later`.
    retries: Vec<Trial>,
    later: Vec<usize>,
    /// A crash that no suspect has caused again so far, and the instruction that came last before it.
    unexplained: Option<(usize, String)>,
    /// The guest leaves the swept code by itself, so silence means nothing.
    falls_silent: bool,
}

impl Trials {
    pub fn new(findings: Vec<Finding>, watch: Duration) -> Self {
        Self {
            current: Trial::of(&Vec::from_iter(0..findings.len())),
            findings,
            watch,
            retries: Vec::new(),
            later: Vec::new(),
            unexplained: None,
            falls_silent: false,
        }
    }

    pub fn reach(&mut self, index: usize) {
        self.current.waiting.remove(&index);
        self.current.reached.push((index, Instant::now()));
        self.record(index, (Verdict::Survived, String::new()));
    }

    /// A hart ran the instruction, and could not take the event.
    pub fn miss(&mut self, index: usize, why: String) {
        if self.findings[index].result == Verdict::NotReached {
            self.findings[index].desc = why;
        }
    }

    fn record(&mut self, index: usize, (result, desc): Failure) {
        (self.findings[index].result, self.findings[index].desc) = (result, desc);
    }

    /// Ends the current trial, and tells whether there is another.
    pub fn end(&mut self, end: End) -> bool {
        let trial = take(&mut self.current);
        if let Some(&(last, time)) = trial.reached.last() {
            let is_suspect =
                |&&(index, at): &&(_, Instant)| index != last && time - at < self.watch;
            let earlier = trial.reached.iter().filter(is_suspect).map(|it| it.0);
            if !matches!(end, End::Alive) {
                self.later.extend(&trial.waiting);
            }
            self.judge(last, earlier.collect(), trial, end);
        } else {
            self.bisect(&trial.others);
        }
        self.current = self.retries.pop().unwrap_or_else(|| {
            self.report_unexplained("it did not when they were tried again");
            Trial::of(&take(&mut self.later))
        });
        !self.current.waiting.is_empty()
    }

    /// `last` is the instruction that `trial` reached last, and `earlier` those just before it.
    fn judge(&mut self, last: usize, earlier: Vec<usize>, trial: Trial, end: End) {
        let alone = |is_control, others| Trial {
            is_control,
            others,
            ..Trial::of(&[last])
        };
        let failure = match end {
            End::Alive if trial.is_control => {
                let desc = "the guest stopped running this code; with no event it goes on";
                (Verdict::Hung, desc.into())
            }
            End::Silent if !trial.is_control && !self.falls_silent => {
                let is_control = earlier.is_empty();
                let others = [earlier, trial.others].concat();
                return self.retries.push(alone(is_control, others));
            }
            End::Alive | End::Silent | End::Finished => {
                self.falls_silent |= trial.is_control;
                return self.bisect(&trial.others);
            }
            End::Crashed(how) if !earlier.is_empty() => {
                self.unexplained.get_or_insert((last, how));
                return self.retries.push(alone(false, earlier));
            }
            End::Crashed(how) => (Verdict::Crashed, how),
            End::Handler(failure) => failure,
        };
        self.record(last, failure);
        self.unexplained = None;
        // The failure is explained, but it cut short the watch on these.
        self.later.extend(earlier.into_iter().chain(trial.others));
    }

    /// Ends the sweep early. What is still waiting or under suspicion has not been shown to survive.
    pub fn abandon(&mut self) {
        let trials = take(&mut self.retries)
            .into_iter()
            .chain([take(&mut self.current)]);
        let mut open = take(&mut self.later);
        for trial in trials {
            let is_recent = |(_, at): &&(_, Instant)| at.elapsed() < self.watch;
            open.extend(
                trial
                    .reached
                    .iter()
                    .filter(is_recent)
                    .map(|&(index, _)| index),
            );
            open.extend(trial.waiting.into_iter().chain(trial.others));
        }
        for index in open {
            let desc = "the sweep ended before it could tell".into();
            self.record(index, (Verdict::NotReached, desc));
        }
        self.report_unexplained("which one is unknown");
    }

    fn report_unexplained(&mut self, doubt: &str) {
        if let Some((last, how)) = self.unexplained.take() {
            let desc = format!("{how}, after this event or an earlier one; {doubt}");
            self.record(last, (Verdict::Crashed, desc));
        }
    }

    fn bisect(&mut self, suspects: &[usize]) {
        let halves = suspects.chunks(suspects.len().div_ceil(2).max(1));
        self.retries.extend(halves.map(Trial::of));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Sweeps a guest that ends as `fail` says, `delay` instructions after an event at `culprit`.
    fn sweep(culprit: usize, delay: usize, fail: &End) -> (Vec<Verdict>, usize) {
        let finding = |address| Finding {
            address,
            encoding: 0,
            result: Verdict::NotReached,
            desc: String::new(),
        };
        let mut trials = Trials::new((0..64).map(finding).collect(), Duration::from_secs(60));
        let count = (1..).find(|_| {
            let Trial {
                waiting,
                is_control,
                ..
            } = &trials.current;
            let harmed = !is_control && waiting.contains(&culprit);
            let reached = waiting
                .iter()
                .copied()
                .filter(|&index| !harmed || index <= culprit + delay);
            Vec::from_iter(reached)
                .into_iter()
                .for_each(|index| trials.reach(index));
            !trials.end(if harmed { fail.clone() } else { End::Alive })
        });
        (
            trials.findings.iter().map(|found| found.result).collect(),
            count.unwrap(),
        )
    }

    #[test]
    fn a_late_failure_is_bisected_to_the_one_instruction_that_caused_it() {
        for (fail, verdict) in [
            (End::Crashed(String::new()), Verdict::Crashed),
            (End::Silent, Verdict::Hung),
        ] {
            for (culprit, delay) in [(0, 0), (20, 0), (20, 30), (63, 0)] {
                let (verdicts, trials) = sweep(culprit, delay, &fail);
                let mut expected = vec![Verdict::Survived; 64];
                expected[culprit] = verdict;
                assert_eq!(verdicts, expected, "{fail:?} at {culprit}");
                assert!(trials < 32, "{trials} trials");
            }
        }
    }
}
