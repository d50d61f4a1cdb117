//! The command line and the control socket, on good input and on bad.
#![cfg(target_arch = "riscv64")]

mod bad_input;
mod commands;
mod flat;
mod on_server {
    mod cli;
    mod framing;
}
mod run;

use integration::{Qmp, Vm, files, json};

/// A VM whose hart 0 takes every event, and prints `EVENT on 0`.
fn inject_target() -> Vm {
    let kernel = files::guest("inject-target");
    let mut vm = Vm::start(&["--kernel", &kernel, "--cpus", "7"]);
    vm.wait_for("ready");
    vm
}

/// A VM that powers off as soon as it is resumed.
fn paused() -> Vm {
    Vm::start(&["--kernel", &files::guest("tiny"), "--paused"])
}

fn status(qmp: &mut Qmp) -> String {
    let reply = qmp.call("query-status", json!({}));
    assert_eq!(reply["running"], reply["status"] == "running", "{reply}");
    reply["status"].as_str().unwrap().into()
}
