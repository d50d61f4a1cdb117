//! A loop whose true profile is known, to hold profilers against.

use alloc::format;
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};
use core::time::Duration;

use fastrand::Rng;

use super::{Options, Result, require_sse, spin};
use crate::console::println;
use crate::hart::Hart;
use crate::perf::{Percent, Plan, Report, Route};
use crate::preempt::IrqGuard;
use crate::sched::{self, Task};
use crate::time;

/// One percent of an average round, which is 140,000 instructions.
const PERCENT: usize = 700;
/// So many rounds in a row are alike. Several samples then fall in each streak, which halves the
/// part that chance has in a profile.
const STREAK: usize = 32;

#[inline(never)]
fn masked_60(percent: usize) {
    spin(60 * percent);
}

#[inline(never)]
fn masked_30(percent: usize) {
    spin(30 * percent);
}

#[inline(never)]
fn unmasked_10(percent: usize) {
    spin(10 * percent);
}

/// A third of the streaks spend all their masked time in one function, and the others in the other.
#[inline(never)]
fn round(streak: usize, percent: usize) {
    let irq = IrqGuard::new();
    match streak % 3 {
        0 => masked_30(percent * 3),
        _ => masked_60(percent * 3 / 2),
    }
    drop(irq);
    unmasked_10(percent);
}

#[derive(Default)]
struct Progress {
    /// The sum of every round's `percent`.
    work: AtomicUsize,
    stop: AtomicBool,
}

#[inline(never)]
fn repeat(progress: &Progress) {
    let mut random = Rng::with_seed(1);
    for number in (0..).take_while(|_| !progress.stop.load(Relaxed)) {
        // With any regular pattern of lengths, samples fall in step at some rates.
        let percent = random.usize(PERCENT / 2..=PERCENT * 3 / 2);
        round(number / STREAK, percent);
        progress.work.fetch_add(percent, Relaxed);
    }
}

/// Runs the loop on some harts until it is dropped.
pub struct Load(Arc<Progress>, Vec<Arc<Task>>);

impl Load {
    pub fn on(harts: impl Iterator<Item = Hart>) -> Self {
        let progress = Arc::new(Progress::default());
        let start = |hart| {
            let progress = progress.clone();
            Task::new(move || repeat(&progress)).start_on(hart)
        };
        let tasks = harts.map(start).collect();
        Self(progress, tasks)
    }

    /// The work done so far, in average rounds.
    pub fn rounds(&self) -> usize {
        self.0.work.load(Relaxed) / PERCENT
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.stop.store(true, Relaxed);
        self.1.iter().for_each(|task| task.join());
    }
}

/// Runs the loop on every hart for a profiler outside, and reports its speed each second.
pub fn run(options: &Options) -> Result {
    let duration = options.duration()?.unwrap_or(Duration::MAX);
    let load = Load::on(Hart::online());
    println!("shares: ready");
    let began = time::now();
    while let Some(left) = duration.checked_sub(time::since(began)) {
        let (start, before) = (time::now(), load.rounds());
        sched::sleep(left.min(Duration::from_secs(1)));
        let (rounds, micros) = (
            load.rounds() - before,
            time::since(start).as_micros() as u64,
        );
        println!("shares: {rounds} rounds in {micros} us");
    }
    Ok(())
}

/// The loop profiled by both routes, side by side.
pub struct Comparison {
    rate: u64,
    duration: Duration,
}

impl Comparison {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            rate: options.rate()?.unwrap_or(199),
            duration: options.duration()?.unwrap_or(Duration::from_secs(2)),
        })
    }

    pub fn run(self) -> Result {
        let Self { rate, duration } = self;
        let hart = Hart::last();
        println!(
            "Profiling {hart} twice at {rate} Hz. Its loop has interrupts off 90% of the time."
        );
        let _load = Load::on([hart].into_iter());
        let record = |route| {
            let hart = Some(hart);
            Report::record(Plan { route, rate, hart }, duration, &mut || ())
        };
        let (timer, sse) = (record(Route::Timer)?, record(Route::Overflow)?);

        let row =
            |cell: &dyn Fn(&Report) -> String| println!("  {:<52}{}", cell(&timer), cell(&sse));
        println!("  {:<52}{}", "by timer interrupt", "by SSE overflow");
        for rank in 0..timer.functions.len().max(sse.functions.len()).min(4) {
            row(&|report| match report.functions.get(rank) {
                Some((name, count)) => {
                    format!("{:3}%  {name:.40}", Percent::of(*count, report.samples))
                }
                None => String::new(),
            });
        }
        row(&|report| {
            let Report {
                samples,
                lost,
                throttled,
                ..
            } = report;
            let due = report.elapsed.as_micros() as u64 * rate / 1_000_000;
            format!("{samples} samples of {due} due, {throttled} throttled, {lost} lost")
        });
        let [timer, sse] = [timer, sse].map(|report| report.share("::masked_"));
        println!("Samples where interrupts were off: {timer}% by timer, {sse}% by SSE.");
        Ok(())
    }
}

pub fn profile(options: &Options) -> Result {
    require_sse()?;
    Comparison::new(options)?.run()
}
