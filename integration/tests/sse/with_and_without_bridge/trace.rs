//! `--trace`, checked against the guest's own account of what it did.

use std::fs;

use integration::place::transports;
use integration::{Vm, files};

/// The guest's console, and its trace.
fn traced(guest: &str, harts: &str, cmdline: &str) -> (String, String) {
    let kernel = files::guest(guest);
    let mut vm = Vm::start(&[
        "--kernel",
        &kernel,
        "--cpus",
        harts,
        "--cmdline",
        cmdline,
        "--trace",
        "trace",
    ]);
    let console = vm.wait().success().stdout;
    (console, fs::read_to_string(vm.path("trace")).unwrap())
}

fn address_after(line: &str, label: &str) -> u64 {
    let (_, rest) = line.split_once(&format!("{label}0x")).expect(line);
    u64::from_str_radix(rest.split(' ').next().unwrap(), 16).unwrap()
}

#[test]
fn every_call_entry_and_completion_is_logged_for_its_hart() {
    for transport in transports() {
        let cmdline = format!("transport={transport} seed=2 steps=400");
        let (console, trace) = traced("random-calls", "2", &cmdline);
        let (console, _) = console.split_once("differs").unwrap();
        for hart in 0..2 {
            let own = |line: &&str| line.contains(&format!(" hart={hart} pc=0x802"));
            let lines: Vec<_> = trace.lines().filter(own).collect();
            for (said, logged) in [
                ("register ", "sse register("),
                ("unregister ", "sse unregister("),
                ("enable ", "sse enable("),
                ("disable ", "sse disable("),
                ("hart_unmask ", "sse hart_unmask()"),
                ("enter ", "sse enter "),
                ("leave ", "sse complete() -> completed "),
                ("= Err(AlreadyStarted)", "-> ALREADY_STARTED"),
            ] {
                let done = console.matches(&format!("{hart}: {said}")).count();
                assert_ne!(done, 0, "hart {hart} never printed {said}");
                let found = lines.iter().filter(|line| line.contains(logged)).count();
                assert_eq!(found, done, "{logged} on hart {hart}");
            }
        }
    }
}

#[test]
fn a_self_inject_reads_as_call_entry_and_completion() {
    for transport in transports() {
        let cmdline = format!("transport={transport} only=self-inject rounds=1");
        let (_, trace) = traced("bench", "1", &cmdline);
        let mut lines = trace
            .lines()
            .skip_while(|line| !line.contains("sse inject"));
        let [inject, enter, complete] = [(); 3].map(|()| lines.next().unwrap());
        assert!(
            inject.ends_with("sse inject(local-software, 0x0) -> SUCCESS 0x0"),
            "{inject}"
        );
        assert!(enter.ends_with("sse enter local-software"), "{enter}");
        let after_the_ecall = address_after(inject, "pc=") + 4;
        assert_eq!(address_after(enter, "pc="), after_the_ecall);
        assert_eq!(address_after(complete, "resuming at "), after_the_ecall);

        let pmu: Vec<_> = lines
            .filter_map(|line| Some(line.split_once(" pmu ")?.1))
            .collect();
        assert!(pmu[0].starts_with("snapshot_set_shmem(0x802"), "{pmu:?}");
        assert_eq!(pmu[1], "num_counters() -> SUCCESS 0x8");
        assert_eq!(
            pmu[2],
            "counter_config_matching(0x0, 0xff, 0x2, 0x1, 0x0) -> SUCCESS 0x0"
        );
    }
}
