//! The built-in guest, under Hartbreak and on bare OpenSBI.

#![cfg(target_arch = "riscv64")]

mod image;
mod profile;
mod selftest;
mod stress;
mod workloads;

use integration::{Outcome, Process, files, outside, run};

/// Runs a workload under Hartbreak to its end.
#[track_caller]
fn boot(harts: usize, workload: &str) -> Outcome {
    run(&["--cpus", &harts.to_string(), "--cmdline", workload])
}

/// Runs a workload on bare OpenSBI. `options` are those of `cargo xtask firmware`.
#[track_caller]
fn boot_on_firmware(options: &str, workload: &str) -> Outcome {
    let options: Vec<_> = ["--cmdline", workload]
        .into_iter()
        .chain(options.split(' '))
        .collect();
    Process::run(&mut outside::firmware(&files::built_in_guest(), &options))
}

/// The number before the last `label` in `text`.
#[track_caller]
fn number_before(label: &str, text: &str) -> f64 {
    let before = text.rsplit_once(label).map(|(before, _)| before);
    let number = before.and_then(|before| before.split_whitespace().last()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number before {label:?} in:\n{text}"))
}

#[track_caller]
fn assert_says(outcome: &Outcome, words: &[&str]) {
    for word in words {
        assert!(outcome.stdout.contains(word), "no {word:?} in\n{outcome}");
    }
}
