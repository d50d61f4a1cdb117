//! What SBI calls, events and overflow samples cost the guest, by guests/src/bin/bench.rs.

#![cfg(target_arch = "riscv64")]

use integration::place::{bridged, transports};
use integration::report::{Table, unit};
use integration::{Outcome, files, run};

fn measure(transport: &str, harts: &str, options: &str) -> Outcome {
    let (kernel, cmdline) = (
        files::guest("bench"),
        format!("transport={transport} {options}"),
    );
    run(&["--kernel", &kernel, "--cpus", harts, "--cmdline", &cmdline]).success()
}

fn calls_and_events() {
    for transport in transports() {
        let target = match (*transport, bridged()) {
            ("alias", false) => 33_000.0,
            ("alias", true) => 25_000.0,
            _ => 35_000.0,
        };
        let one = measure(transport, "1", "samples=0");
        let many = measure(transport, "32", "samples=0 only=self-inject").figure("self-inject");
        let mut table = Table::new(&format!("Calls and events, by the {transport} ID"));
        table.row("SBI call that KVM serves", one.figure("base-call"), unit());
        table.row(
            "SBI call that the VMM serves (attribute read)",
            one.figure("sse-call"),
            unit(),
        );
        table
            .row(
                "self-inject and complete",
                one.figure("self-inject"),
                unit(),
            )
            .at_most_counted(target);
        table
            .row("the same with 32 vCPUs", many, unit())
            .peer("1 vCPU", one.figure("self-inject"))
            .at_most_counted(target);
        table.print();
    }
}

fn samples(source: &str) {
    for transport in transports() {
        let mut table = Table::new(&format!(
            "Overflow samples from the {source}, by the {transport} ID"
        ));
        for (name, work) in [
            ("overflow", "overflow, empty handler and complete"),
            (
                "linux-sample",
                "the same with attribute read, counter stop and restart",
            ),
        ] {
            let outcome = measure(transport, "1", &format!("only={name}"));
            assert_eq!(
                outcome.stderr.contains("timer's estimate"),
                source == "timer"
            );
            table.row(work, outcome.figure(name), unit());
        }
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
