//! Reboots, resets and the ways in which a run ends.

use integration::json;

use crate::keyed;

#[test]
fn a_reboot_and_a_reset_start_afresh_and_keep_what_was_typed() {
    let mut vm = keyed(&["--cpus", "2"]);
    let mut qmp = vm.qmp();
    let inject = json!({"event": "local-software", "hart": 0, "wait": true, "timeout": 150});
    qmp.call("inject-sse", inject.clone());

    vm.send("retyped early\n.");
    assert_eq!(
        qmp.event("RESET")["data"],
        json!({"guest": true, "reason": "guest-reset"})
    );
    vm.wait_for("ready");
    vm.wait_for("typed early");
    qmp.call("system_reset", json!({}));
    assert_eq!(qmp.event("RESET")["data"]["guest"], false);
    vm.wait_for("ready");

    // The guest could register its event again, and takes it.
    qmp.call("inject-sse", inject);
    vm.send("q");
    vm.wait().success();
}

#[test]
fn on_reset_pause_keeps_the_guest_until_it_is_reset() {
    let mut vm = keyed(&["--on-reset", "pause"]);
    let mut qmp = vm.qmp();
    vm.send("r");
    qmp.event("STOP");
    assert_eq!(qmp.call("query-status", json!({}))["status"], "shutdown");
    vm.cli(&["resume"]).failure(&["reset"]);
    vm.cli(&["reset"]).success();
    vm.cli(&["resume"]).success();
    vm.wait_for("ready");
}

#[test]
fn a_panic_that_pauses_is_not_announced_as_a_shutdown() {
    let mut vm = integration::Vm::start(&["--cmdline", "panic", "--on-reset", "pause", "--paused"]);
    let mut qmp = vm.qmp();
    qmp.call("cont", json!({}));
    assert_eq!(qmp.event("GUEST_PANICKED")["data"]["action"], "pause");
    qmp.event("STOP");
    assert!(qmp.events.iter().all(|event| event["event"] != "SHUTDOWN"));
}

#[test]
fn on_reset_exit_has_a_status_of_its_own() {
    let mut vm = keyed(&["--on-reset", "exit"]);
    vm.send("r");
    assert_eq!(vm.wait().failure(&["rebooted"]).status.code(), Some(4));
}

#[test]
fn sigterm_is_announced_and_removes_the_socket() {
    let mut vm = keyed(&[]);
    let mut qmp = vm.qmp();
    vm.signal(libc::SIGTERM);
    assert_eq!(qmp.event("SHUTDOWN")["data"]["reason"], "host-signal");
    assert_eq!(vm.wait().status.code(), Some(128 + libc::SIGTERM));
    assert!(!std::fs::exists(vm.socket()).unwrap());
}
