//! Storms, RAS reports, profiles and backtraces.
#![cfg(target_arch = "riscv64")]

mod backtraces;
mod debian;
mod linux;
mod memory_errors;
mod profiles;
mod storms;

use std::io::Read;

use integration::{Qmp, Vm, assert_in_order, hartbreak, json, terminal};
use serde_json::Value;

/// Starts a workload of the built-in guest, and waits for a line of its output.
#[track_caller]
fn start(cpus: &str, cmdline: &str, ready: &str) -> Vm {
    let mut vm = Vm::start(&["--cpus", cpus, "--cmdline", cmdline]);
    vm.wait_for(ready);
    vm
}

/// Sends a command without waiting for its reply.
fn begin(qmp: &mut Qmp, command: &str, arguments: Value) {
    qmp.send(json!({"execute": command, "arguments": arguments}).to_string());
}

/// Runs a client on a terminal, and sends it SIGINT when it shows `progress`. Returns all that it
/// showed, and its status.
#[track_caller]
fn interrupt(vm: &Vm, args: &str, progress: &str) -> (String, Option<i32>) {
    let (mut screen, terminal) = terminal();
    let mut client = hartbreak(&Vec::from_iter(args.split(' ')))
        .args(["--qmp", &vm.socket()])
        .stdout(terminal.try_clone().unwrap())
        .stderr(terminal)
        .spawn()
        .unwrap();
    let (mut shown, mut byte, mut sent) = (Vec::new(), [0], false);
    while screen.read_exact(&mut byte).is_ok() {
        shown.extend(byte);
        if !sent && shown.ends_with(progress.as_bytes()) {
            // SAFETY: it takes two numbers, and the child has not been reaped.
            sent = unsafe { libc::kill(client.id().cast_signed(), libc::SIGINT) } == 0;
        }
    }
    (
        String::from_utf8(shown).unwrap(),
        client.wait().unwrap().code(),
    )
}

/// The `self` share, in percent, of the function in a profile's table whose name ends in `name`.
#[track_caller]
fn share(table: &str, name: &str) -> f64 {
    let line = table.lines().find(|line| line.ends_with(name));
    let line = line.unwrap_or_else(|| panic!("no {name} in {table}"));
    line.split('%').next().unwrap().trim().parse().unwrap()
}
