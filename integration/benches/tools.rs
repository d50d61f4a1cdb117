//! What profiles cost a guest, and how quick storms, RAS reports and backtraces are.
#![cfg(target_arch = "riscv64")]

#[path = "../tests/tools/debian.rs"]
mod debian;

use std::time::Instant;

use integration::report::{Table, median, unit};
use integration::{Process, Vm, eventually, hartbreak, json};

const RATE: f64 = 999.0;

fn nanoseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

/// Starts `hartbreak profile`, and returns once it is sampling.
fn profiler(vm: &mut Vm, options: &[&str]) -> Process {
    drop(vm.connect());
    let profiler = Process::spawn(
        hartbreak(&["profile", "--duration", "1h", "--qmp", &vm.socket()]).args(options),
    );
    let timers = format!("/proc/{}/timers", vm.id());
    eventually("sampling has begun", || {
        !std::fs::read_to_string(&timers).unwrap().is_empty()
    });
    profiler
}

/// Adds the share of its time that a guest loses, and what that makes for each sample.
fn add_cost(table: &mut Table, what: &str, plain: f64, profiled: f64, sample_limit: Option<f64>) {
    let lost = 1.0 - plain / profiled;
    table
        .row(&format!("{what}: cost to the guest"), 100.0 * lost, "%")
        .at_most_counted(3.0);
    let sample = table.row(&format!("{what}: one sample"), lost * 1e9 / RATE, unit());
    if let Some(limit) = sample_limit {
        sample.at_most_counted(limit);
    }
}

/// In counted mode the host has one CPU, so the client's work counts against the guest too.
#[test]
fn profiles() {
    let round = |vm_options: &[&str], options: Option<&[&str]>| {
        let mut vm =
            Vm::start(&[&["--paused", "--cmdline", "shares ms=1000"], vm_options].concat());
        let _profiler = options.map(|options| profiler(&mut vm, options));
        vm.qmp().call("cont", json!({}));
        let line = vm.wait_for(" rounds in ");
        let figures = Vec::from_iter(line.split(' ').filter_map(|word| word.parse::<f64>().ok()));
        figures[1] / figures[0]
    };
    let mut table = Table::new("Profiling the built-in guest at 999 Hz");
    let plain = round(&[], None);
    for (what, vm_options, options, limit) in [
        ("stacks", &[][..], &[][..], None),
        ("pc only", &[], &["--pc-only"], None),
        (
            "pc only, no sandbox",
            &["--no-sandbox"],
            &["--pc-only"],
            Some(13_000.0),
        ),
    ] {
        add_cost(
            &mut table,
            what,
            plain,
            round(vm_options, Some(options)),
            limit,
        );
    }
    table.print();
}

#[test]
fn commands() {
    let mut table = Table::new("Storms, RAS reports and backtraces");
    let mut vm = Vm::start(&["--memory", "8M", "--cmdline", "ras"]);
    vm.wait_for("0 retired");
    let mut qmp = vm.qmp();
    let storm = qmp.call(
        "inject-storm",
        json!({"event": "local-low-ras", "count": 1000, "timeout": 180}),
    );
    let figure = |path| storm.pointer(path).unwrap().as_f64().unwrap();
    table.row(
        "storm with wait: each event",
        figure("/seconds") * 1e9 / 999.0,
        unit(),
    );
    table.row(
        "storm with wait: raise to entry, p50",
        figure("/entry-ns/p50"),
        unit(),
    );
    table.row(
        "storm with wait: raise to completion, p50",
        figure("/completion-ns/p50"),
        unit(),
    );

    let error = json!({"address": 0x8070_0000_u32, "wait": true, "timeout": 180});
    for (name, arguments) in [("inject-memory-error", error), ("query-stacks", json!({}))] {
        let times = (0..21).map(|_| nanoseconds(|| drop(qmp.call(name, arguments.clone()))));
        table.row(&format!("{name}, request to reply"), median(times), unit());
    }
    let times = (0..5).map(|_| nanoseconds(|| drop(vm.cli(&["backtrace"]).success())));
    table.row("hartbreak backtrace", median(times), unit());
    table.print();
}

mod counted {
    use integration::linux::Shell;

    use super::*;

    /// Deep stacks that seldom repeat, and a hundred thousand symbols.
    #[test]
    fn linux() {
        let (_guest, mut vm, kallsyms) = debian::with_kallsyms("1");
        let symbols = ["--symbols", &kallsyms];
        let work = |vm: &mut Vm| {
            nanoseconds(|| drop(vm.sh("for i in 1 2; do ls -lR /sys > /dev/null; done")))
        };
        work(&mut vm);
        let plain = work(&mut vm);
        let mut table = Table::new("Debian's kernel, listing /sys");
        let mut profiler = profiler(&mut vm, &symbols);
        add_cost(&mut table, "stacks at 999 Hz", plain, work(&mut vm), None);
        profiler.signal(libc::SIGINT);
        profiler.wait().success();
        let backtrace =
            nanoseconds(|| drop(vm.cli(&[&["backtrace"][..], &symbols].concat()).success()));
        table.row("hartbreak backtrace --symbols kallsyms", backtrace, unit());
        table.print();
    }
}
