//! `hartbreak run`: what it loads, what it prints, and how it ends.

use std::fs;

use integration::{Process, files, hartbreak, json, run};

use crate::flat::{DEBUG_CONSOLE, Flat, SYSTEM_RESET, UART};
use crate::{paused, status};

#[test]
fn the_built_in_guest_runs_with_no_options() {
    let outcome = run(&[]).success();
    assert!(outcome.stdout.contains("built-in guest"), "{outcome}");
    assert_eq!(outcome.stderr, "");
}

#[test]
fn the_guest_sees_its_harts_and_memory() {
    let kernel = files::built_in_guest();
    let outcome = run(&["--kernel", &kernel, "--cpus", "3", "--memory", "0.5g"]).success();
    assert!(outcome.stdout.contains("3 harts, 512 MiB"), "{outcome}");
}

#[test]
fn a_flat_file_prints_through_both_consoles_in_order() {
    let guest = Flat::default()
        .store_byte(UART, b'a')
        .ecall(DEBUG_CONSOLE, 2, &[b'b'.into()])
        .store_byte(UART, b'c');
    assert_eq!(guest.run().success().stdout, "abc");
}

#[test]
fn a_failure_that_the_guest_reports_is_the_status() {
    let outcome = Flat::default().ecall(SYSTEM_RESET, 0, &[0, 1]).run();
    assert_eq!(outcome.failure(&["failure"]).status.code(), Some(3));
    run(&["--cmdline", "panic"]).failure(&["failure"]);
}

#[test]
fn a_paused_vm_runs_nothing_until_it_is_resumed() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    assert_eq!(status(&mut qmp), "prelaunch");
    vm.cli(&["resume"]).success();
    let expected = json!({"guest": true, "reason": "guest-shutdown"});
    assert_eq!(qmp.event("SHUTDOWN")["data"], expected);
    vm.wait().success();
    assert!(!fs::exists(vm.socket()).unwrap());
}

#[test]
fn the_version_and_the_help_name_what_there_is() {
    let version = Process::run(&mut hartbreak(&["--version"])).success();
    assert_eq!(
        version.stdout.trim(),
        concat!("hartbreak ", env!("CARGO_PKG_VERSION"))
    );
    let help = Process::run(&mut hartbreak(&["--help"])).success();
    for command in ["run", "inject", "status", "pause", "resume", "quit"] {
        assert!(help.stdout.contains(&format!("\n  {command} ")), "{help}");
    }
}
