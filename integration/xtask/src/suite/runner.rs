//! Runs cases in batches, a batch to a boot, and each case in a process of its own.

use std::env;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::place::{Place, within};
use super::tally::Tally;
use crate::host::parts::{Emulator, debug_info};
use crate::host::{Host, Job};
use crate::process::{Run, quote};
use crate::stage::Stage;

/// One function of one test executable.
#[derive(Clone)]
pub struct Case {
    /// The executable's name on the stage, under `tests`.
    pub group: String,
    /// The function's path within it.
    pub function: String,
}

impl Case {
    /// Every case in the executable `group`.
    pub fn list(stage: &Stage, group: &str) -> Result<Vec<Self>> {
        let mut list = Command::new(interpreter()?);
        list.arg(stage.path().join("tests").join(group));
        let list = list.args(["--list", "--format=terse"]).read()?;
        let functions = list.lines().filter_map(|line| line.strip_suffix(": test"));
        let case = |function: &str| Self {
            group: group.into(),
            function: function.into(),
        };
        Ok(functions.map(case).collect())
    }

    pub fn path(&self) -> String {
        format!("{}::{}", self.group, self.function)
    }

    pub fn label(&self, place: &Place) -> String {
        format!("{} [{}]", self.path(), place.label())
    }
}

/// What runs a RISC-V program on this machine. Programs that it starts in turn run natively.
fn interpreter() -> Result<std::path::PathBuf> {
    if cfg!(target_arch = "riscv64") {
        return Ok("env".into());
    }
    Ok(Emulator::get()?.user())
}

/// What all batches of a run share.
pub struct Runner<'a> {
    pub stage: &'a Stage,
    pub tally: &'a Tally,
    pub long: bool,
    /// Whether to show what cases print as they run, and not only when they fail.
    pub show_output: bool,
}

/// Comes before a case's status, on a line of its own in the batch's output.
const END: &str = "hartbreak-case-ended ";
/// The status of `integration::not_run`.
const NOT_RUN: &str = "77";

impl Runner<'_> {
    /// Runs `cases` and records a result for each, even if the host dies under one of them.
    pub fn run(&self, place: &Place, mut cases: &[Case]) {
        while !cases.is_empty() {
            let mut progress = Progress {
                runner: self,
                place,
                cases,
                line: Vec::new(),
                output: String::new(),
                since: Instant::now(),
            };
            let result = self.start(place, cases, &mut progress);
            let [case, rest @ ..] = progress.cases else {
                return;
            };
            let error = result.err().map(|error| format!("{error:#}"));
            let error = error.unwrap_or("its batch ended early".into());
            let output = format!("{}{error}", progress.output);
            self.tally.fail(&case.label(place), &output);
            cases = &cases[cases.len() - rest.len()..];
        }
    }

    fn start(&self, place: &Place, cases: &[Case], output: &mut Progress) -> Result<()> {
        let mut script = String::from("export RUST_BACKTRACE=0\n");
        if self.long {
            script += "export HARTBREAK_LONG=1\n";
        }
        if cases.iter().any(|case| within(&case.path(), "debug_info")) {
            let folder = quote(debug_info()?)?;
            writeln!(script, "export HARTBREAK_DEBUG_INFO={folder}")?;
        }
        if *place == Place::Outside {
            let xtask = quote(env::current_exe()?)?;
            writeln!(
                script,
                "export HARTBREAK_XTASK={xtask} HARTBREAK_PROFILE=outside"
            )?;
        }
        // Tells the parser that the boot is over.
        writeln!(script, "echo {END}")?;
        for case in cases {
            let prefix = match place {
                Place::Outside => quote(interpreter()?)?,
                Place::On(_) if within(&case.path(), "as_root") => String::new(),
                Place::On(host) => host.as_user()?,
            };
            // Only its owner installs the bridge on a real machine.
            if matches!(place, Place::On(host) if host.bridge && host.runs_natively()) {
                script += "{ hartbreak bridge status >/dev/null || \
                           (echo 'needs `hartbreak bridge install`'; exit 77); } && ";
            }
            let Case { group, function } = case;
            writeln!(
                script,
                "{prefix} \"$HARTBREAK_FILES/tests/{group}\" --exact {function} \
                 --include-ignored --nocapture --quiet 2>&1; printf '\\n{END}%s\\n' $?"
            )?;
        }
        let mut tests: Vec<_> = cases.iter().map(|case| case.group.as_str()).collect();
        tests.dedup();
        let job = Job {
            script,
            tests: &tests,
            stage: self.stage,
            shares: &[],
            terminal: false,
            patience: Some(Duration::from_mins(if self.long { 120 } else { 10 })),
        };
        let status = match place {
            Place::Outside => Host::default().run_here(&job, output)?,
            Place::On(host) => host.run(&job, output)?,
        };
        ensure!(status == 0, "its batch ended with status {status}");
        Ok(())
    }
}

/// Turns a batch's output into results.
struct Progress<'a> {
    runner: &'a Runner<'a>,
    place: &'a Place,
    /// Those with no result yet.
    cases: &'a [Case],
    line: Vec<u8>,
    output: String,
    since: Instant,
}

impl Progress<'_> {
    fn take_line(&mut self, line: &str) {
        let Some(status) = line.strip_prefix(END.trim_end()).map(str::trim) else {
            let chatter = ["running 1 test", "test result: ok", "has been running for"];
            if line.trim() != "." && !chatter.iter().any(|text| line.contains(text)) {
                let repeated_blank = self.output.is_empty() || self.output.ends_with("\n\n");
                if self.runner.show_output && !(line == "\n" && repeated_blank) {
                    print!("{line}");
                }
                self.output += line;
            }
            return;
        };
        if let (false, [case, rest @ ..]) = (status.is_empty(), self.cases) {
            let (tally, label) = (self.runner.tally, case.label(self.place));
            let last_line = self.output.trim().lines().last().unwrap_or_default();
            match status {
                "0" => tally.pass(&label, 1, self.since.elapsed()),
                NOT_RUN => tally.not_run(&label, last_line),
                _ if self.runner.show_output => tally.fail(&label, &format!("status {status}")),
                _ => tally.fail(&label, &format!("{}status {status}", self.output)),
            }
            self.cases = rest;
        }
        self.output.clear();
        self.since = Instant::now();
    }
}

impl Write for Progress<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            self.line.push(byte);
            if byte == b'\n' {
                let line = std::mem::take(&mut self.line);
                self.take_line(&String::from_utf8_lossy(&line));
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
