//! `cargo xtask order`: writes the linker script that puts the code of a launch side by side.
//!
//! Linux maps a program 64 KiB at a time, at 17,000 instructions each, and a launch runs a little
//! of nearly all of them. The emulator's log of what it translates tells which sections those are.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use crate::host::{Host, Job, Machine};
use crate::process::quote;
use crate::stage::{self, Stage, scratch};
use crate::toolchain::{LINUX, workspace};

const SCRIPT: &str = "vmm/build/order.ld";
/// Where the traced binary is linked. No other code of the host runs there.
const BASE: &str = "0x20000000";
/// How many bytes of other instances of a generic function a lasting pattern may bring along.
const BALLAST: u64 = 512;

pub fn run() -> Result<ExitCode> {
    let folder = scratch("order")?;
    let [map, log] = ["map", "log"].map(|name| folder.path().join(name).display().to_string());
    let link = format!("-Clink-arg=-Wl,-Ttext-segment={BASE},--no-demangle,-Map={map}");
    let package = ["--package=hartbreak", "--bin=hartbreak", "--profile=dist"];
    let built =
        stage::build(&[&["rustc"], &package[..], &["--target", LINUX, "--", &link]].concat())?;
    let stage = Stage::empty()?;
    let binary = built.last().context("cargo built no hartbreak")?;
    stage.add("bin/hartbreak", &binary.path)?;
    stage.add_guests()?;

    let range = format!("{BASE}+0x1000000");
    let extra = ["-d", "in_asm", "-dfilter", &range, "-D", &log];
    let machine = Machine {
        extra: extra.map(String::from).into(),
        ..Machine::default()
    };
    let job = Job {
        script: format!("exec sh -c {}\n", quote(include_str!("order.sh"))?),
        stage: &stage,
        tests: &[],
        shares: &[],
        terminal: false,
        patience: None,
    };
    let host = Host {
        machine,
        ..Host::default()
    };
    ensure!(host.run(&job, &mut io::sink())? == 0, "the launches failed");

    let (map, log) = (fs::read_to_string(map)?, fs::read_to_string(log)?);
    fs::write(workspace().join(SCRIPT), script(&sections(&map), &log))?;
    eprintln!("xtask: wrote {SCRIPT}");
    Ok(ExitCode::SUCCESS)
}

fn address(word: &str) -> Option<u64> {
    u64::from_str_radix(word.strip_prefix("0x")?.trim_end_matches(':'), 16).ok()
}

/// An input section of code.
struct Section {
    start: u64,
    size: u64,
    /// The pattern that matches it alone, and one that will match it in later builds too.
    exact: String,
    lasting: String,
}

fn sections(map: &str) -> Vec<Section> {
    let words = Vec::from_iter(map.split_whitespace());
    let section = |&[name, start, size, file]: &[&str; 4]| {
        let (start, size) = (address(start)?, address(size)?);
        if !name.starts_with(".text") || start == 0 || size == 0 {
            return None;
        }
        let file = file.rsplit('/').next()?.trim_end_matches(')');
        // The C library has one section for each of its members.
        let exact = match name {
            ".text" => format!("*{}(.text)", file.replace('(', ":")),
            _ => format!("*({name})"),
        };
        let lasting = without_hashes(&exact);
        Some(Section {
            start,
            size,
            exact,
            lasting,
        })
    };
    let mut sections = Vec::from_iter(words.array_windows().filter_map(section));
    sections.sort_by_key(|section| section.start);
    sections
}

/// Rust's symbols end with a hash, or have one for each crate, which any change may alter.
fn without_hashes(name: &str) -> String {
    if let Some((path, _)) = name.rsplit_once("17h").filter(|_| name.contains("._ZN")) {
        return format!("{path}17h*)");
    }
    let mut parts = name.split("Cs");
    let first = parts.next().unwrap_or(name).to_owned();
    parts.fold(first, |pattern, part| match part.split_once('_') {
        Some((hash, rest)) if hash.len() <= 11 => format!("{pattern}Cs*_{rest}"),
        _ => format!("{pattern}Cs{part}"),
    })
}

/// The sections that ran, in that order.
fn script(sections: &[Section], log: &str) -> String {
    let addresses = log
        .lines()
        .filter_map(|line| address(line.split(' ').next()?));
    let holder = |address| sections[..sections.partition_point(|it| it.start <= address)].last();
    let mut seen = HashSet::new();
    let ran = Vec::from_iter(
        addresses
            .filter_map(holder)
            .filter(|it| seen.insert(it.start)),
    );
    let mut patterns = Vec::new();
    for section in ran {
        let namesakes = sections
            .iter()
            .filter(|other| other.lasting == section.lasting);
        let ballast = namesakes.map(|other| other.size).sum::<u64>() - section.size;
        let pattern = if ballast > BALLAST {
            &section.exact
        } else {
            &section.lasting
        };
        if !patterns.contains(&pattern.as_str()) {
            patterns.push(pattern.as_str());
        }
    }
    // The C library's jumps reach only 1 MiB, so this part of it stays next to the rest, which ends `.text`.
    patterns.sort_by_key(|pattern| pattern.starts_with("*("));
    format!(
        "/* Written by `cargo xtask order`. A stale entry costs time, and does no other harm. */\n\
         SECTIONS {{ .text.launch : {{\n{}\n}} }} INSERT AFTER .text;\n",
        patterns.join("\n")
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn sections_are_listed_once_as_they_first_ran_and_without_hashes() {
        let map = " .text._ZN3vmm3run17h0123456789abcdefE\n  0x1000 0x20 /tmp/a.o\n \
                   .text 0x1020 0x10 /usr/lib/libc.a(read.o)\n \
                   .text._RNvCs1a2b3c4d5e6_3std4cold 0x1030 0x10 /tmp/a.o\n \
                   .text._RNvCs1a2b3c4d5e6_3std4exit 0x1040 0x10 /tmp/a.o";
        let log = "IN:\n0x1024:  addi\n0x1000:  addi\n0x1028:  ret\n0x1040:  ret";
        let script = super::script(&super::sections(map), log);
        let expected = [
            "*libc.a:read.o(.text)",
            "*(.text._ZN3vmm3run17h*)",
            "*(.text._RNvCs*_3std4exit)",
        ];
        assert!(
            script.contains(&format!("{{\n{}\n}}", expected.join("\n"))),
            "{script}"
        );
    }
}
