//! `cargo xtask test` and `cargo xtask bench`.

mod checks;
mod place;
mod runner;
mod tally;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result};
use clap::Args;

pub use self::place::Kind;
use self::place::Place;
use self::runner::{Case, Runner};
use self::tally::Tally;
use crate::dist::Packages;
use crate::host::parts::Kernel;
use crate::host::{self, Host};
use crate::stage::{self, Hartbreak, Stage};
use crate::toolchain::{self, LINUX, workspace};

/// Enough that a boot costs little, and few enough that the hosts finish together.
const CASES_PER_BOOT: usize = 48;

#[derive(Args)]
pub struct Suite {
    /// Run only what has one of these in its path, such as `qmp`, `cli::bad_input`, `lint` or `unit`
    filter: Vec<String>,
    /// Run only on hosts with this in their label, such as `plain` or `counted`
    #[arg(long, value_name = "TEXT")]
    on: Option<String>,
    /// Include the long runs
    #[arg(long)]
    long: bool,
    /// Show what passing tests print too
    #[arg(long)]
    show_output: bool,
    /// kvm-unit-tests' sbi.flat, for the tests that run it
    #[arg(long, value_name = "PATH")]
    sbi_flat: Option<PathBuf>,
    /// A static riscv64 kvmtool, as a further peer
    #[arg(long, value_name = "PATH")]
    kvmtool: Option<PathBuf>,
}

impl Suite {
    pub fn run(&self, kind: Kind) -> Result<ExitCode> {
        let tally = Tally::default();
        if kind == Kind::Test && self.only_lints() {
            checks::lint(&tally, |name| self.selects(name));
        } else {
            let (stage, cases) = self.prepare(&tally, kind)?;
            self.run_cases(&stage, &tally, cases, kind)?;
        }
        Ok(tally.finish())
    }

    /// All that comes before the hosts. A download, a link or the VMM's own crate leaves a core
    /// idle, and cargo locks each profile's folder apart, so the profiles go side by side.
    fn prepare(&self, tally: &Tally, kind: Kind) -> Result<(Stage, Vec<Case>)> {
        let whole = kind == Kind::Test && self.filter.is_empty();
        let unit = kind == Kind::Test && self.wants_unit_tests();
        let (staged, done) = thread::scope(|scope| {
            // The hosts and `dist` only get ahead. What fails is tried again, and reported, later.
            if whole {
                scope.spawn(|| (Host::default().prepare(), Kernel::Unstable.initramfs()));
            }
            toolchain::cargo()?;
            if whole {
                scope.spawn(|| Hartbreak::build("dist"));
            }
            let checks = scope.spawn(|| {
                if kind == Kind::Test {
                    checks::lint(tally, |name| self.selects(name));
                }
                unit.then(|| checks::unit_tests(tally)).transpose()
            });
            anyhow::Ok((self.stage(kind, unit), checks.join()))
        })?;
        let (stage, mut cases) = staged?;
        let done = done.unwrap_or_else(|panic| resume_unwind(panic))?;
        let done = done.unwrap_or_default();
        cases.retain(|case| case.group != "unit" || !done.contains(&case.function));
        let wants_dist = |path: String| place::within(&path, "dist") && self.selects(&path);
        if cases.iter().map(Case::path).any(wants_dist)
            && let Err(error) = add_packages(&stage)
        {
            // The other tests need none of it, and have been waited for.
            tally.fail("dist: the packages", &format!("{error:#}"));
            cases.retain(|case| !place::within(&case.path(), "dist"));
        }
        Ok((stage, cases))
    }

    /// Builds what runs on RISC-V.
    fn stage(&self, kind: Kind, unit: bool) -> Result<(Stage, Vec<Case>)> {
        let stage = Stage::with_hartbreak(match kind {
            Kind::Test => "release",
            Kind::Bench => "dist",
        })?;
        stage.add_guests()?;
        self.add_given_files(&stage)?;
        let mut cases = self.build(&stage, kind)?;
        if unit {
            cases.extend(unit_tests(&stage)?);
        }
        Ok((stage, cases))
    }

    fn only_lints(&self) -> bool {
        !self.filter.is_empty() && self.filter.iter().all(|filter| filter.starts_with("lint"))
    }

    fn selects(&self, path: &str) -> bool {
        self.filter.is_empty() || self.filter.iter().any(|filter| path.contains(filter))
    }

    fn wants_unit_tests(&self) -> bool {
        self.filter.is_empty() || self.filter.iter().any(|filter| filter.starts_with("unit"))
    }

    fn add_given_files(&self, stage: &Stage) -> Result<()> {
        for (name, path) in [("sbi-flat", &self.sbi_flat), ("kvmtool", &self.kvmtool)] {
            if let Some(path) = path {
                stage.add(&format!("given/{name}"), path)?;
            }
        }
        Ok(())
    }

    /// Builds the integration package's executables, or only those that the filters start with.
    fn build(&self, stage: &Stage, kind: Kind) -> Result<Vec<Case>> {
        let (option, folder) = match kind {
            Kind::Test => ("test", "tests"),
            Kind::Bench => ("bench", "benches"),
        };
        let folder = workspace().join("integration").join(folder);
        let exists = |name: &&str| {
            folder.join(name).join("main.rs").exists() || folder.join(format!("{name}.rs")).exists()
        };
        let groups = self.filter.iter().filter_map(|f| f.split("::").next());
        let mut groups: Vec<_> = groups.filter(|&g| g != "unit" && g != "lint").collect();
        if self.filter.is_empty() || !groups.iter().all(exists) {
            groups = vec!["*"];
        } else if groups.is_empty() {
            return Ok(Vec::new());
        }
        let targets: Vec<_> = groups.iter().map(|g| format!("--{option}={g}")).collect();
        let mut args = vec![
            "build",
            "--release",
            "--package=integration",
            "--target",
            LINUX,
        ];
        args.extend(targets.iter().map(String::as_str));
        let mut cases = Vec::new();
        for built in stage::build(&args)? {
            if built.kind == option {
                stage.add(&format!("tests/{}", built.name), &built.path)?;
                for case in Case::list(stage, &built.name)? {
                    place::check_modules(&folder.join(&case.group), &case.function)?;
                    cases.push(case);
                }
            }
        }
        Ok(cases)
    }

    fn run_cases(&self, stage: &Stage, tally: &Tally, cases: Vec<Case>, kind: Kind) -> Result<()> {
        // The flag says that each of these cases is a batch of its own.
        let mut plan: BTreeMap<(Place, bool), Vec<Case>> = BTreeMap::new();
        for case in cases.iter().filter(|case| self.selects(&case.path())) {
            let path = case.path();
            let too_long = (place::within(&path, "long") && !self.long).then_some("needs --long");
            for place in place::places(&path, kind) {
                if self
                    .on
                    .as_ref()
                    .is_some_and(|on| !place.label().contains(on))
                {
                    continue;
                }
                match too_long.or(place::obstacle(&path, &place)) {
                    Some(reason) => tally.not_run(&case.label(&place), reason),
                    None => {
                        let alone = place == Place::Outside || place::within(&path, "alone");
                        plan.entry((place, alone)).or_default().push(case.clone());
                    }
                }
            }
        }
        for (place, _) in plan.keys() {
            match place {
                Place::Outside => Host::default().prepare()?,
                Place::On(host) => host.prepare()?,
            }
        }
        if !host::is_native() && !plan.is_empty() {
            eprintln!("xtask: this machine has no RISC-V KVM, so the hosts are emulated");
            if kind == Kind::Bench {
                eprintln!("xtask: no figure below is a hardware result");
            }
        }

        let show_output = self.show_output || kind == Kind::Bench;
        let runner = Runner {
            stage,
            tally,
            long: self.long,
            show_output,
        };
        let batches = plan.iter().flat_map(|((place, alone), cases)| {
            let size = if *alone { 1 } else { CASES_PER_BOOT };
            cases.chunks(size).map(move |cases| (place, cases))
        });
        // Counted cases tend to be long, and those with a boot to themselves fill the end.
        let mut batches: Vec<_> = batches.collect();
        batches.sort_by_key(|&(place, cases)| Reverse((place.is_counted(), cases.len())));
        let batches = Mutex::new(batches.into_iter());
        let next = || batches.lock().ok()?.next();
        // Side by side, benchmarks would disturb each other, and so would tests that share a host.
        let side_by_side = if show_output || host::is_native() {
            1
        } else {
            2
        };
        thread::scope(|scope| {
            for _ in 0..side_by_side {
                scope.spawn(|| {
                    while let Some((place, cases)) = next() {
                        runner.run(place, cases);
                    }
                });
            }
        });
        Ok(())
    }
}

/// Adds what users get, under `dist`.
fn add_packages(stage: &Stage) -> Result<()> {
    let packages = Packages::build()?;
    stage.add("dist/hartbreak", &packages.binary)?;
    stage.add("dist/hartbreak.deb", &packages.deb)?;
    stage.add("dist/hartbreak.tar.gz", &packages.tarball)
}

/// Builds the VMM's unit tests for RISC-V.
fn unit_tests(stage: &Stage) -> Result<Vec<Case>> {
    let built = stage::build(&[
        "test",
        "--no-run",
        "--release",
        "--package=hartbreak",
        "--lib",
        // Few of them need RISC-V, so optimising would take longer than it saves.
        "--config=profile.release.package.hartbreak.opt-level=0",
        "--target",
        LINUX,
    ])?;
    let built = built.first().context("cargo built no unit tests")?;
    stage.add("tests/unit", &built.path)?;
    Case::list(stage, "unit")
}
