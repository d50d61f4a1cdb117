//! The binary that users get. Link-time optimisation can break what works in other builds.

use std::fs;
use std::process::Command;

use integration::{Process, files, temp_dir};

#[test]
fn a_copy_of_it_alone_runs_its_guest_and_takes_an_event() {
    let dir = temp_dir();
    let binary = dir.path().join("hartbreak");
    fs::copy(files::dist(), &binary).unwrap();
    let command = |line: &str| {
        let mut command = Command::new(&binary);
        command.env_clear().current_dir(&dir);
        command.args(line.split(' ')).args(["--qmp", "qmp"]);
        command
    };
    let mut vm = Process::spawn(&mut command("run --cpus 2 --cmdline idle"));
    vm.wait_for("idle: ready");
    let maps = fs::read_to_string(format!("/proc/{}/maps", vm.id())).unwrap();
    assert!(!maps.contains(".so"), "it is not static:\n{maps}");
    let inject = "inject local-software --hart 1 --wait --timeout 2m";
    Process::run(&mut command(inject)).success();
    vm.wait_for("event local-software on hart 1");
    Process::run(&mut command("quit")).success();
    vm.wait().success();
}
