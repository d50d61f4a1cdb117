//! OpenSBI as the oracle: the same guests, on firmware with no hypervisor.

mod outside {
    use integration::{Process, files, outside, place};

    /// The options of a host, and the transport to use on it.
    const HOSTS: [(&[&str], &str); 3] = [
        (&["--profile", "server"], "standard"),
        (&["--profile", "server", "--no-bridge"], "alias"),
        (&["--profile", "plain", "--no-bridge"], "alias"),
    ];

    /// The trace's last lines: how OpenSBI answers, and how Hartbreak does. docs/sse.md says why.
    const DIFFERENCES: [(&str, &str, &str); 5] = [
        ("read local-high-ras", "Err(NotSupported)", "Ok(())"),
        ("read global-high-ras", "Err(NotSupported)", "Ok(())"),
        ("read local-low-ras", "Err(NotSupported)", "Ok(())"),
        ("read global-low-ras", "Err(NotSupported)", "Ok(())"),
        ("a global inject checks its hart", "true", "false"),
    ];

    /// The guest's lines, without the firmware's banner. The hart is like one of our guests': it
    /// lacks the H extension, and has an overflow event.
    fn on_opensbi(guest: &str, harts: &str, options: &str, first_line: &str) -> Vec<String> {
        let cmdline = format!("transport=standard {options}");
        let options = [
            &["--profile", "plain", "--cpus", harts, "--cmdline", &cmdline][..],
            &["--", "-cpu", "rv64,h=false,sscofpmf=true"],
        ];
        let mut firmware = outside::firmware(&files::guest(guest), &options.concat());
        let console = Process::run(&mut firmware).success().stdout;
        // Firmware does not pass the guest's verdict on to the emulator.
        assert!(!console.contains("FAILED"), "{console}");
        let lines = console.lines().map(str::to_owned);
        lines
            .skip_while(|line| !line.starts_with(first_line))
            .collect()
    }

    #[test]
    fn opensbi_passes_the_portable_checks() {
        let passed = on_opensbi("conformance", "3", "portable=1", "ok ");
        assert!(
            passed.last().unwrap().starts_with("ok harts::"),
            "{passed:?}"
        );
    }

    #[test]
    fn random_calls_agree() {
        let kernel = files::guest("random-calls");
        let seeds = if place::long() { 1..=10 } else { 1..=1 };
        for seed in seeds {
            let options = format!("seed={seed} steps=2000");
            let mut expected = on_opensbi("random-calls", "2", &options, "1: ");
            let entries = expected.iter().filter(|line| line.contains(": enter "));
            assert!(entries.count() >= 100, "the trace shows too little");
            for (call, theirs, ours) in DIFFERENCES {
                let line = |answer| format!("differs: {call} = {answer}");
                let listed = expected.iter_mut().find(|found| **found == line(theirs));
                *listed.unwrap_or_else(|| panic!("OpenSBI has changed: {call}")) = line(ours);
            }
            for (host, transport) in HOSTS {
                let cmdline = format!("transport={transport} {options}");
                let args = [
                    "run",
                    "--kernel",
                    &kernel,
                    "--cpus",
                    "2",
                    "--cmdline",
                    &cmdline,
                ];
                let mut command = match transport {
                    "standard" => outside::bridged_hartbreak(host, &args),
                    _ => outside::hartbreak(host, &args),
                };
                let trace = Process::run(&mut command).success().stdout;
                for (number, (ours, theirs)) in (1..).zip(trace.lines().zip(&expected)) {
                    assert_eq!(ours, theirs, "line {number} on {host:?} with {cmdline}");
                }
                assert_eq!(trace.lines().count(), expected.len());
            }
        }
    }
}
