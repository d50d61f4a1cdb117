//! The commands that talk to a running VM.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;

use integration::{Process, Value, hartbreak, temp_dir};

use crate::{inject_target, paused};

#[test]
fn inject_takes_an_event_however_it_is_spelled() {
    let mut vm = inject_target();
    for spelling in [
        "local-software",
        "LOCAL_SOFTWARE",
        "0xFFFF0000",
        "4294901760",
    ] {
        let outcome = vm
            .cli(&["inject", spelling, "--wait", "--timeout", "2m"])
            .success();
        assert_eq!(outcome.stdout, "local-software on hart 0: completed\n");
        vm.wait_for("local-software on 0");
    }
    vm.cli(&["inject", "nmi"])
        .failure(&["unknown event", "local-software"]);
    vm.cli(&["inject", "local-software", "--hart", "7"])
        .failure(&["no hart 7"]);
}

#[test]
fn inject_says_why_an_event_does_not_run() {
    let mut vm = inject_target();
    let inject = ["inject", "local-software", "--hart", "2"];
    let first = vm.cli(&inject).success();
    assert!(first.stdout.contains("pending: disabled"), "{first}");
    assert!(!first.stdout.contains("merged"), "{first}");
    let waiting = [&inject[..], &["--wait", "--timeout", "50ms"]].concat();
    vm.cli(&waiting).failure(&["disabled", "merged"]);
}

#[test]
fn status_shows_the_same_counts_as_a_table_and_as_json() {
    let mut vm = inject_target();
    vm.cli(&["inject", "local-low-ras", "--wait", "--timeout", "2m"])
        .success();

    let table = vm.cli(&["status"]).success();
    for line in ["status: running", "hart 3: masked", "hart 5: stopped"] {
        assert!(table.stdout.contains(line), "{table}");
    }
    let row = table
        .stdout
        .lines()
        .find(|l| l.starts_with("local-low-ras"));
    let row: Vec<_> = row.unwrap().split_whitespace().skip(1).collect();
    assert_eq!(row, ["0", "enabled", "0", "1", "0", "0", "1", "1", "0"]);

    let json = vm.cli(&["status", "--json"]).success().stdout;
    let json: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(json["status"], "running");
    let mut events = json["harts"][0]["events"].as_array().unwrap().iter();
    let event = events.find(|e| e["event"] == "local-low-ras").unwrap();
    assert_eq!([&event["raised"], &event["completed"]], [1, 1]);
}

#[test]
fn pause_holds_an_event_back_until_resume_and_quit_ends_the_vm() {
    let mut vm = inject_target();
    vm.cli(&["pause"]).success();
    assert!(vm.cli(&["status"]).stdout.contains("status: paused"));
    let inject = ["inject", "local-software", "--wait", "--timeout", "300ms"];
    vm.cli(&inject).failure(&["paused"]);
    assert!(!vm.stdout().contains("local-software on 0"));
    vm.cli(&["resume"]).success();
    vm.wait_for("local-software on 0");
    vm.cli(&["quit"]).success();
    vm.wait().success();
}

#[test]
fn a_socket_with_no_vm_behind_it_is_named() {
    let mut vm = paused();
    drop(vm.connect());
    vm.signal(libc::SIGKILL);
    vm.wait();
    fs::write(vm.path("file"), "").unwrap();
    // Side by side, as each gives a VM a second to appear.
    let sockets = [vm.socket(), vm.path("missing"), vm.path("file")];
    let ask = |socket| Process::spawn(hartbreak(&["status", "--qmp"]).arg(socket));
    for (socket, mut client) in sockets.iter().zip(sockets.each_ref().map(ask)) {
        client.wait().failure(&[socket, "is a VM running"]);
    }
}

#[test]
fn a_socket_that_speaks_something_else_is_named() {
    let dir = temp_dir();
    let socket = dir.path().join("other");
    let listener = UnixListener::bind(&socket).unwrap();
    let mut client = Process::spawn(hartbreak(&["quit", "--qmp"]).arg(&socket));
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"220 ready\r\n").unwrap();
    client.wait().failure(&["no QMP greeting"]);
}
