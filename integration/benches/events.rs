//! What SBI calls, events and overflow samples cost the guest, by guests/src/bin/bench.rs.

#![cfg(target_arch = "riscv64")]

use std::fs;
use std::process::Command;

use integration::place::{bridged, transports};
use integration::report::{Row, Table, unit};
use integration::{Outcome, Process, files, run};

/// The arguments of `hartbreak run` that make the guest time one kind of work.
fn arguments(transport: &str, work: &str, guest_options: &str) -> [String; 4] {
    let samples = u8::from(matches!(work, "overflow" | "linux-sample"));
    let cmdline = format!("transport={transport} only={work} samples={samples} {guest_options}");
    [
        "--kernel".into(),
        files::guest("bench"),
        "--cmdline".into(),
        cmdline,
    ]
}

fn measure(transport: &str, work: &str, options: &[&str]) -> Outcome {
    let arguments = arguments(transport, work, "");
    run(&[&arguments.each_ref().map(String::as_str), options].concat()).success()
}

/// A row with the figure as the peers would have it, and beside it the default, sandboxed one.
fn row<'a>(
    table: &'a mut Table,
    label: &str,
    transport: &str,
    work: &str,
) -> (&'a mut Row, [f64; 2]) {
    let [open, sandboxed] =
        [&["--no-sandbox"][..], &[]].map(|options| measure(transport, work, options).figure(work));
    (
        table.row(label, open, unit()).peer("sandboxed", sandboxed),
        [open, sandboxed],
    )
}

fn calls_and_events() {
    for transport in transports() {
        let target = if *transport == "alias" && bridged() {
            23_000.0
        } else {
            31_000.0
        };
        let mut table = Table::new(&format!("Calls and events, by the {transport} ID"));
        row(
            &mut table,
            "SBI call that KVM serves",
            transport,
            "base-call",
        );
        row(
            &mut table,
            "SBI call that the VMM serves (attribute read)",
            transport,
            "sse-call",
        );
        let (event, [one, sandboxed]) = row(
            &mut table,
            "self-inject and complete",
            transport,
            "self-inject",
        );
        event.at_most_counted(target);
        sandbox_row(&mut table, one, sandboxed);
        let many = measure(transport, "self-inject", &["--no-sandbox", "--cpus", "32"])
            .figure("self-inject");
        table
            .row("with 32 vCPUs", many, unit())
            .at_most_counted(1.1 * one);
        table.print();
    }
}

fn samples(source: &str) {
    for transport in transports() {
        let notice = measure(transport, "overflow", &[]).stderr;
        assert_eq!(notice.contains("timer's estimate"), source == "timer");
        let mut table = Table::new(&format!(
            "Overflow samples from the {source}, by the {transport} ID"
        ));
        let (sample, _) = row(
            &mut table,
            "overflow, empty handler and complete",
            transport,
            "overflow",
        );
        if bridged() {
            sample.at_most_counted(26_000.0);
        }
        let label = "the same with attribute read, counter stop and restart";
        let (_, [cost, _]) = row(&mut table, label, transport, "linux-sample");
        table
            .row("that at 999 Hz costs the guest", cost * 999.0 / 1e7, "%")
            .at_most_counted(5.0);
        table.print();
    }
}

/// Debian interprets seccomp filters, where many hosts compile them.
fn sandbox_with_jit() {
    const SWITCH: &str = "/proc/sys/net/core/bpf_jit_enable";
    let was = fs::read_to_string(SWITCH).unwrap();
    fs::write(SWITCH, "1").unwrap();
    let mut table = Table::new("Self-inject and complete, with the host's BPF JIT on");
    for transport in transports() {
        let label = format!("by the {transport} ID");
        let (_, [open, sandboxed]) = row(&mut table, &label, transport, "self-inject");
        sandbox_row(&mut table, open, sandboxed);
    }
    fs::write(SWITCH, was).unwrap();
    table.print();
}

fn sandbox_row(table: &mut Table, open: f64, sandboxed: f64) {
    let share = 100.0 * (sandboxed / open - 1.0);
    (table.row("added by the sandbox", share, "%")).at_most_counted(20.0);
}

/// Guest exits and system calls, which carry over to hardware as instruction counts do not.
fn exits_and_system_calls() {
    const TRACEPOINTS: [&str; 2] = ["kvm:kvm_exit", "raw_syscalls:sys_enter"];
    // It may be there already.
    Process::run(Command::new("mount").args(["-t", "tracefs", "none", "/sys/kernel/tracing"]));
    let count = |transport, rounds: u32| {
        let mut perf = Command::new("perf");
        perf.args([
            "stat",
            "-x,",
            "-e",
            &TRACEPOINTS.join(","),
            "hartbreak",
            "run",
        ]);
        let outcome = Process::run(perf.args(arguments(
            transport,
            "self-inject",
            &format!("rounds={rounds}"),
        )))
        .success();
        TRACEPOINTS.map(|name| {
            let line = outcome.stderr.lines().find(|line| line.contains(name));
            line.and_then(|line| line.split(',').next()?.parse::<f64>().ok())
                .unwrap()
        })
    };
    for transport in transports() {
        // The guest warms up with a tenth more.
        let (few, many) = (count(transport, 10), count(transport, 1010));
        let mut table = Table::new(&format!(
            "Each self-inject and complete, by the {transport} ID"
        ));
        table.row("exits from the guest", (many[0] - few[0]) / 1100.0, "");
        table.row("system calls", (many[1] - few[1]) / 1100.0, "");
        table.print();
    }
}

mod with_and_without_bridge {
    #[test]
    fn calls_and_events() {
        crate::calls_and_events();
    }

    #[test]
    fn samples_by_timer() {
        crate::samples("timer");
    }

    mod as_root {
        #[test]
        fn samples_by_perf() {
            crate::samples("perf event");
        }

        mod counted {
            #[test]
            fn sandbox_with_jit() {
                crate::sandbox_with_jit();
            }

            #[test]
            fn exits_and_system_calls() {
                crate::exits_and_system_calls();
            }
        }
    }
}

mod outside {
    use integration::report::Table;
    use integration::{Process, files, outside};

    /// The floor that firmware sets, with no hypervisor in the way.
    #[test]
    fn opensbi() {
        let mut table = Table::new("Calls and events on bare OpenSBI");
        for (clock, unit) in [(&["--counted"][..], "instructions"), (&[], "ns")] {
            let options = [clock, &["--cpus", "1", "--cmdline", "samples=0"]].concat();
            let outcome = Process::run(&mut outside::firmware(&files::guest("bench"), &options));
            for (name, work) in [
                ("base-call", "SBI call"),
                ("sse-call", "attribute read"),
                ("self-inject", "self-inject and complete"),
            ] {
                table.row(work, outcome.figure(name), unit);
            }
        }
        table.print();
    }
}
