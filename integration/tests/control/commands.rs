//! QMP's commands, errors and events.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use integration::{Process, Qmp, Value, files, json};

use crate::{inject_target, paused, status};

#[track_caller]
fn refused(qmp: &mut Qmp, command: &str, arguments: Value, class: &str, cause: &str) {
    let error = qmp.try_call(command, arguments).unwrap_err();
    assert!(
        error.class == class && error.desc.contains(cause),
        "{error:?}"
    );
}

#[test]
fn capabilities_come_first_and_once() {
    let mut vm = paused();
    let mut qmp = Qmp::greeted(vm.connect());
    assert_eq!(qmp.greeting["QMP"]["capabilities"], json!([]));
    refused(
        &mut qmp,
        "quit",
        json!({}),
        "CommandNotFound",
        "qmp_capabilities",
    );
    refused(
        &mut qmp,
        "qmp_capabilities",
        json!({"enable": ["oob"]}),
        "GenericError",
        "oob",
    );
    qmp.call("qmp_capabilities", json!({"enable": []}));
    refused(
        &mut qmp,
        "qmp_capabilities",
        json!({}),
        "CommandNotFound",
        "already",
    );

    let version = qmp.call("query-version", json!({}));
    assert_eq!(version, qmp.greeting["QMP"]["version"]);
    assert!(version["qemu"]["major"].is_u64(), "{version}");
}

#[test]
fn every_listed_command_exists_and_refuses_an_unknown_argument() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    let listed = qmp.call("query-commands", json!({}));
    let listed = listed.as_array().unwrap().iter();
    let names: Vec<_> = listed.map(|c| c["name"].as_str().unwrap()).collect();
    let promised = "qmp_capabilities query-commands query-version query-status query-cpus-fast \
                    stop cont quit inject-sse query-sse inject-nmi";
    for name in promised.split_whitespace() {
        assert!(names.contains(&name), "{name} is not in {names:?}");
    }
    for name in names.into_iter().filter(|&name| name != "qmp_capabilities") {
        refused(&mut qmp, name, json!({"bogus": 1}), "GenericError", "bogus");
    }
    refused(
        &mut qmp,
        "levitate",
        json!({}),
        "CommandNotFound",
        "levitate",
    );
    assert_eq!(status(&mut qmp), "prelaunch");
}

#[test]
fn query_cpus_fast_names_a_thread_for_each_hart() {
    let mut vm = inject_target();
    let cpus = vm.qmp().call("query-cpus-fast", json!({}));
    let mut threads = std::collections::BTreeSet::new();
    for (index, cpu) in cpus.as_array().unwrap().iter().enumerate() {
        assert_eq!(cpu["cpu-index"], index);
        let thread = cpu["thread-id"].as_u64().unwrap();
        assert!(fs::exists(format!("/proc/{}/task/{thread}", vm.id())).unwrap());
        threads.insert(thread);
    }
    assert_eq!(threads.len(), 7);
}

#[test]
fn each_change_of_state_is_one_event_for_every_client_that_has_negotiated() {
    let mut vm = inject_target();
    let mut shy = Qmp::greeted(vm.connect());
    let (mut driver, mut watcher) = (vm.qmp(), vm.qmp());
    for (command, state) in [("stop", "paused"), ("cont", "running")] {
        for _ in 0..2 {
            driver.call(command, json!({}));
            assert_eq!(status(&mut driver), state);
        }
    }
    driver.call("quit", json!({}));
    vm.wait().success();

    for client in [&mut driver, &mut watcher] {
        let mut events: Vec<_> = client.events.drain(..).collect();
        events.extend(std::iter::from_fn(|| client.receive()));
        events.retain(|event| !event["event"].as_str().unwrap().starts_with("HART_"));
        let names: Vec<_> = events.iter().map(|event| &event["event"]).collect();
        assert_eq!(names, ["STOP", "RESUME", "SHUTDOWN"]);
        assert_eq!(
            events[2]["data"],
            json!({"guest": false, "reason": "host-qmp-quit"})
        );
        assert!(events[0]["timestamp"]["seconds"].as_u64().unwrap() > 1_000_000_000);
        assert!(events[0]["timestamp"]["microseconds"].as_u64().unwrap() < 1_000_000);
    }
    assert_eq!(shy.receive(), None);
}

#[test]
fn inject_sse_refuses_bad_arguments_and_raises_nothing() {
    let mut vm = inject_target();
    let mut qmp = vm.qmp();
    let before = qmp.call("query-sse", json!({}));
    let event = "local-software";
    for (arguments, cause) in [
        (json!({}), "event"),
        (json!({"event": "nmi"}), "local-software"),
        (json!({"event": 1_u64 << 32}), "32-bit"),
        (json!({"event": 0x1234}), "does not offer"),
        (json!({"event": event, "hart": 7}), "no hart 7"),
        (json!({"event": event, "hart": u64::MAX}), "no hart"),
        (json!({"event": event, "hart": -1}), "hart"),
        (json!({"event": event, "hart": "0"}), "hart"),
        (json!({"event": event, "wait": "yes"}), "wait"),
        (
            json!({"event": event, "wait": true, "timeout": -1}),
            "timeout",
        ),
        (
            json!({"event": event, "wait": true, "timeout": 1e300}),
            "timeout",
        ),
        (json!({"event": event, "counter": 0}), "pmu-overflow"),
        (
            json!({"event": "pmu-overflow", "counter": 64}),
            "no counter 64",
        ),
    ] {
        refused(&mut qmp, "inject-sse", arguments, "GenericError", cause);
    }
    assert_eq!(qmp.call("query-sse", json!({})), before);
}

#[test]
fn a_client_that_waits_holds_up_no_other() {
    let mut vm = inject_target();
    let wait = json!({"event": "local-software", "hart": 2, "wait": true, "timeout": 600});
    let mut waiter = vm.qmp();
    waiter.send(json!({"execute": "inject-sse", "arguments": wait}).to_string());
    waiter.send(r#"{"execute": "query-status"}"#);

    let mut other = vm.qmp();
    integration::eventually("the event is raised", || {
        let events = other.call("query-sse", json!({}))["harts"][2]["events"].take();
        events
            .as_array()
            .unwrap()
            .iter()
            .any(|e| e["pending"] == true)
    });
    // The guest's handler for this one enables the first.
    other.call("inject-sse", json!({"event": "global-high-ras"}));
    assert_eq!(waiter.result().unwrap()["status"], "completed");
    assert_eq!(waiter.result().unwrap()["status"], "running");
}

#[test]
fn a_descriptor_is_held_from_getfd_to_closefd() {
    let mut vm = paused();
    let mut qmp = vm.qmp();
    let name = || json!({"fdname": "mine"});
    refused(
        &mut qmp,
        "getfd",
        name(),
        "GenericError",
        "no file descriptor",
    );
    let file = File::create(vm.path("passed")).unwrap();
    file.lock().unwrap();
    qmp.call_with_fd("getfd", name(), file).unwrap();
    // The lock lasts as long as any copy of the descriptor.
    let again = File::open(vm.path("passed")).unwrap();
    assert!(again.try_lock().is_err());
    qmp.call("closefd", name());
    again.try_lock().unwrap();
    refused(&mut qmp, "closefd", name(), "GenericError", "mine");
}

#[test]
fn the_socket_is_its_owners_alone_whatever_the_umask() {
    let dir = integration::temp_dir();
    let socket = dir.path().join("qmp");
    let mut shell = Command::new("sh");
    shell.args(["-c", "umask 0; exec hartbreak run --paused --qmp \"$0\""]);
    let _vm = Process::spawn(shell.arg(&socket));
    Qmp::connect(&socket);
    assert_eq!(socket.metadata().unwrap().mode() & 0o777, 0o600);
}

#[test]
fn qemus_own_client_drives_a_vm() {
    let mut vm = inject_target();
    let script = files::source("integration/tests/control/qemu_client.py");
    Process::run(Command::new("python3").args([&script, &vm.socket()])).success();
    vm.wait_for("local-software on 0");
    vm.wait().success();
}
