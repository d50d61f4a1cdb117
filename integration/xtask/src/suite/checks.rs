//! The part of the suite that needs no RISC-V: linters, and the unit and documentation tests.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::Result;

use super::tally::Tally;
use crate::host::parts;
use crate::process::{Run, installed};
use crate::toolchain::{self, BARE, LINUX, workspace};
use crate::{cache, system};

/// Runs every linter whose name `selected` accepts.
pub fn lint(tally: &Tally, selected: impl Fn(&str) -> bool) {
    let check = |name: &str, command: &dyn Fn() -> Result<Command>| {
        let name = format!("lint::{name}");
        if selected(&name) {
            let start = Instant::now();
            match command().and_then(|mut command| command.current_dir(workspace()).run()) {
                Ok(()) => tally.pass(&name, 1, start.elapsed()),
                Err(error) => tally.fail(&name, &format!("{error:#}")),
            }
        }
    };
    let cargo = |args: &str| {
        let mut cargo = toolchain::cargo()?;
        cargo.args(args.split(' '));
        Ok(cargo)
    };
    let clippy = |args: &str| cargo(&format!("clippy --quiet {args} -- --deny warnings"));
    check("rustfmt", &|| cargo("fmt --all --check"));
    check("clippy", &|| {
        clippy("--all-targets --features=fuzz/targets")
    });
    check("clippy-riscv-linux", &|| {
        let others = "--exclude=guest-kernel --exclude=test-guests --exclude=xtask \
                      --exclude=manuals --exclude=fuzz";
        clippy(&format!(
            "--workspace {others} --all-targets --target={LINUX}"
        ))
    });
    check("clippy-bare-metal", &|| {
        let guests = "--package=guest-kernel --package=test-guests";
        clippy(&format!("{guests} --all-features --target={BARE}"))
    });
    check("vsbi-docs", &|| {
        let mut doc = cargo("doc --quiet --package=vsbi --no-deps")?;
        doc.env("RUSTDOCFLAGS", "--deny warnings");
        Ok(doc)
    });
    check("vsbi-package", &|| {
        cargo("package --quiet --package=vsbi --allow-dirty")
    });
    if installed("cargo-deny") || installed("micromamba") {
        check("cargo-deny", &cargo_deny);
    } else if selected("lint::cargo-deny") {
        let reason = "needs cargo-deny on the path, or micromamba to fetch it";
        tally.not_run("lint::cargo-deny", reason);
    }
    check("shellcheck", &|| {
        system::install(&["shellcheck"])?;
        let mut shellcheck = Command::new("shellcheck");
        shellcheck.arg(".ci/run").args(sources(workspace(), "sh")?);
        Ok(shellcheck)
    });
    check("clang-tidy", &|| {
        system::install(&["clang-tidy"])?;
        let mut tidy = Command::new("clang-tidy");
        tidy.args([
            "--quiet",
            "--warnings-as-errors=*",
            "--checks=bugprone-*,-bugprone-easily-*",
        ]);
        tidy.args(sources(workspace(), "c")?);
        tidy.args(["--", "--target=bpfel", "-Wall", "-Wextra"]);
        Ok(tidy)
    });
    check("ruff", &|| python_tool("ruff", "check --no-cache --quiet"));
    check("ruff-format", &|| {
        python_tool("ruff", "format --check --no-cache --quiet")
    });
    check("mypy", &|| {
        let options = "--strict --follow-imports=silent --cache-dir=target/mypy --no-error-summary";
        let mut mypy = python_tool("mypy", options)?;
        mypy.env("MYPYPATH", parts::python_path()?);
        Ok(mypy)
    });
}

/// Debian has no cargo-deny, and it takes minutes to compile.
fn cargo_deny() -> Result<Command> {
    const PACKAGE: &str = "cargo-deny=0.19";
    let mut deny = if installed("cargo-deny") {
        Command::new("cargo-deny")
    } else {
        let fetch = |dir: &Path| system::conda_forge(PACKAGE, &dir.join("prefix"));
        Command::new(cache::entry("cargo-deny", PACKAGE, fetch)?.join("prefix/bin/cargo-deny"))
    };
    deny.args(["--workspace", "check", "licenses", "bans", "sources"]);
    Ok(deny)
}

/// The command that runs one of Python's linters on all our Python.
fn python_tool(name: &str, args: &str) -> Result<Command> {
    const TOOLS: [&str; 2] = ["ruff==0.14.*", "mypy==1.18.*"];
    system::install(&["python3-venv"])?;
    let environment = cache::entry("python-linters", TOOLS, |dir| {
        let mut venv = Command::new("/usr/bin/python3");
        venv.args(["-m", "venv"]).arg(dir).run()?;
        let mut pip = Command::new(dir.join("bin/python"));
        pip.args(["-m", "pip", "install", "--quiet"])
            .args(TOOLS)
            .run()
    })?;
    let mut tool = Command::new(environment.join("bin/python"));
    tool.args(["-m", name]).args(args.split(' '));
    tool.args(sources(workspace(), "py")?);
    Ok(tool)
}

/// Our files with `extension` under `dir`.
fn sources(dir: &Path, extension: &str) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let path = entry.path();
        if entry.file_type()?.is_dir() && !path.ends_with("target") && !path.ends_with(".git") {
            found.extend(sources(&path, extension)?);
        } else if path.extension().is_some_and(|e| e == extension) {
            found.push(path);
        }
    }
    Ok(found)
}

/// Runs plain `cargo test`, and returns the names of the tests that it ran.
pub fn unit_tests(tally: &Tally) -> Result<BTreeSet<String>> {
    let start = Instant::now();
    let mut cargo = Command::new("cargo");
    cargo
        .args(["test", "--no-fail-fast"])
        .current_dir(workspace());
    let output = cargo.output()?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let passed = stdout.lines().filter_map(|line| {
        let name = line.strip_prefix("test ")?.strip_suffix(" ... ok")?;
        Some(name.trim_end_matches(" - should panic").to_owned())
    });
    let passed: Vec<_> = passed.collect();
    if output.status.success() {
        let name = format!("unit: {} tests on this machine", passed.len());
        tally.pass(&name, passed.len(), start.elapsed());
    } else {
        let stderr = String::from_utf8_lossy(&output.stderr);
        tally.fail("unit: cargo test", &format!("{stdout}\n{stderr}"));
    }
    Ok(passed.into_iter().collect())
}
