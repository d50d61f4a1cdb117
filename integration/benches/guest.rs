//! The tables of the three Linux series that the built-in guest models.

#![cfg(target_arch = "riscv64")]

use std::collections::BTreeMap;

use integration::report::{self, Table};
use integration::{Outcome, Process, files, outside::xtask, place, run};

/// One line of `name=value` words from the guest.
struct Line(BTreeMap<String, String>);

impl Line {
    fn all(kind: &str, outcome: Outcome) -> Vec<Self> {
        let parse = |line: &str| {
            let words = line.strip_prefix(kind)?.split_whitespace();
            let pairs = words.filter_map(|word| word.split_once('='));
            Some(Self(pairs.map(|(k, v)| (k.into(), v.into())).collect()))
        };
        outcome.success().stdout.lines().filter_map(parse).collect()
    }

    fn number(&self, name: &str) -> f64 {
        self.0[name].parse().unwrap()
    }

    fn per_second(&self, name: &str) -> f64 {
        self.number(name) * 1e9 / self.number("ns")
    }
}

fn per_cpu_operations() {
    let lines = Line::all("percpu", run(&["--cmdline", "bench-percpu"]));
    let cost = |like: &Line, way: &str| {
        let same = |line: &&Line| {
            ["operation", "bits"]
                .iter()
                .all(|key| line.0[*key] == like.0[*key])
        };
        let line = lines.iter().filter(same).find(|line| line.0["way"] == way);
        // The clock is coarser than an instruction, and the loops are not quite empty.
        (line.unwrap().number("ps") / 100.0).round() / 10.0
    };
    let (zabha, zacas) = (&lines[0].0["zabha"], &lines[0].0["zacas"]);
    let title = format!("Recoverable per-CPU operations, Zabha {zabha}, Zacas {zacas}");
    let mut recoverable = Table::new(&title);
    let mut through_gp = Table::new("A static per-CPU variable through the hart's register");
    for line in &lines {
        let way = line.0["way"].as_str();
        let (table, share) = match way {
            "recoverable" => (&mut recoverable, 1.0),
            "gp" => (&mut through_gp, 0.25),
            _ => continue,
        };
        let [irq, preempt, plain] = ["irq", "preempt", "plain"].map(|way| cost(line, way));
        let work = format!("{}, {} bits", line.0["operation"], line.0["bits"]);
        table
            .row(&work, cost(line, way), report::unit())
            .peer("interrupts off", irq)
            .peer("preemption off", preempt)
            .peer("not SSE-safe", plain)
            .at_most_counted(share * irq.min(preempt));
    }
    recoverable.print();
    through_gp.print();
}

#[test]
fn per_cpu() {
    per_cpu_operations();
}

mod on_rich {
    mod counted {
        #[test]
        fn per_cpu() {
            crate::per_cpu_operations();
        }
    }
}

/// Pipe ping-pong, unsampled and by each route.
fn sampling() {
    let mut rates = Table::new("Sampling pipe ping-pong by SSE");
    let mut bias = Table::new("Samples of pipe ping-pong at the unmask boundary");
    for (rate, millis) in [(99, 200), (999, 300), (5000, 100), (100_000, 50)] {
        let workload = format!("bench-sampling rate={rate} ms={millis}");
        let lines = Line::all("sampling", run(&["--cmdline", &workload]));
        let [none, timer, sse] = &lines[..] else {
            panic!("{workload} did not report three runs");
        };
        let (rate, saturated) = (f64::from(rate), rate == 100_000);
        let mut row = |what: &str, unit, figure: &dyn Fn(&Line) -> f64, floor: Option<f64>| {
            let row = rates.row(&format!("{rate} Hz: {what}"), figure(sse), unit);
            row.peer("timer", figure(timer));
            match (what, floor) {
                (_, Some(floor)) => row.at_least(floor),
                ("lost", _) if !saturated => row.at_most(0.0),
                _ => row,
            };
        };
        // Within 3%, and one sample at the window's edge.
        let reached = 0.97 * rate - 1000.0 / f64::from(millis);
        let reached = (place::counted() && !saturated).then_some(reached);
        row(
            "rate",
            "samples/s",
            &|line| line.per_second("samples"),
            reached,
        );
        row("lost", "samples", &|line| line.number("lost"), None);
        row(
            "throttled",
            "samples",
            &|line| line.number("throttled"),
            None,
        );
        let speed = |line: &Line| 100.0 * line.per_second("trips") / none.per_second("trips");
        row(
            "throughput",
            "% of unsampled",
            &speed,
            saturated.then_some(1.0),
        );

        if rate == 999.0 {
            let share = sse.number("boundary_percent");
            let row = bias.row("by SSE, at 999 Hz", share, "%");
            row.peer("timer", timer.number("boundary_percent"));
            // Only where a nanosecond is an instruction is the true share known.
            if place::counted() {
                let truth = 100.0 * none.number("boundary_instructions") / none.number("ns");
                row.peer("true share", truth);
                row.target("within 2 points of it", (share - truth).abs() <= 2.0);
            }
        }
    }
    bias.print();
    rates.print();
}

#[test]
fn sampling_by_the_hosts_timer() {
    sampling();
}

mod as_root {
    mod counted {
        #[test]
        fn sampling_by_perf_events() {
            println!("\nWith overflows from perf events:");
            crate::sampling();
        }
    }
}

mod outside {
    use super::*;

    /// Builds the guest with these features, and returns its path.
    fn kernel(name: &str, features: &str) -> String {
        const TARGET: &str = "riscv64gc-unknown-none-elf";
        let folder = format!("target/bench-{name}");
        let mut build = xtask(&[
            "cargo",
            "build",
            "--package=guest-kernel",
            "--profile=guest",
        ]);
        build.args(["--target", TARGET, "--target-dir", &folder]);
        Process::run(build.args(["--features", features])).success();
        files::source(&format!("{folder}/{TARGET}/guest/guest-kernel"))
    }

    /// Two builds of the guest, which differ in nothing else, on one boot of a counted host.
    #[test]
    fn folded_need_resched() {
        let script = r#"for groups in 10 20 30 40 50 60; do for kernel in "${@:2}"; do
            "$1" run --kernel "$kernel" --cmdline "bench-pipes groups=$groups loops=4" || exit
        done; done"#;
        let mut host = xtask(&["host", "--no-build", "--user", "--counted", "--"]);
        host.args(["bash", "-c", script, "bash", &files::hartbreak()]);
        host.args([kernel("folded", ""), kernel("separate", "separate-resched")]);

        let mut table =
            Table::new("Hackbench-style pipes on one hart, need-resched folded, counted");
        for pair in Line::all("pipes", Process::run(&mut host)).chunks(2) {
            assert_eq!(
                [&pair[0].0["folded"], &pair[1].0["folded"]],
                ["true", "false"]
            );
            let [folded, separate] =
                [0, 1].map(|i| pair[i].number("ns") / pair[i].number("messages"));
            let work = format!("{} groups", pair[0].0["groups"]);
            table
                .row(&work, folded, "instructions a message")
                .peer("separate", separate);
            table.row(&work, 100.0 * (1.0 - folded / separate), "% saved");
        }
        table.print();
    }
}
