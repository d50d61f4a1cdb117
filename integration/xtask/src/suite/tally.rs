//! Reports each result as it comes, and the totals at the end.

use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Default)]
struct Counts {
    passed: usize,
    failed: Vec<String>,
    not_run: Vec<String>,
}

/// The results so far.
#[derive(Default)]
pub struct Tally(Mutex<Counts>);

impl Tally {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records that `name`, which stands for `count` tests, passed.
    pub fn pass(&self, name: &str, count: usize, took: Duration) {
        println!("ok      {name} ({:.1} s)", took.as_secs_f32());
        self.counts().passed += count;
    }

    pub fn fail(&self, name: &str, output: &str) {
        let output = output.trim().replace('\n', "\n    ");
        println!("FAILED  {name}\n    {output}");
        self.counts().failed.push(name.into());
    }

    pub fn not_run(&self, name: &str, reason: &str) {
        self.counts().not_run.push(format!("{name}: {reason}"));
    }

    /// Prints the totals. A run in which nothing ran has failed.
    pub fn finish(&self) -> ExitCode {
        let counts = self.counts();
        println!();
        for name in &counts.not_run {
            println!("not run {name}");
        }
        for name in &counts.failed {
            println!("FAILED  {name}");
        }
        if !counts.not_run.is_empty() {
            println!("{} not run", counts.not_run.len());
        }
        println!("{} passed, {} failed", counts.passed, counts.failed.len());
        if counts.failed.is_empty() && counts.passed > 0 {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        }
    }
}
