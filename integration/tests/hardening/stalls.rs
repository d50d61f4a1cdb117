//! Nobody who floods, hangs or never reads holds up `quit`, another client or another hart.

mod on_server {
    use std::fs::File;
    use std::io::{self, ErrorKind, Write};
    use std::os::fd::AsRawFd;
    use std::process::Stdio;

    use integration::{
        Direct, Process, Qmp, Value, eventually, files, hartbreak, json, patience, temp_dir,
    };

    use crate::{cap, hostile};

    fn waited_event(hart: usize) -> Value {
        let timeout = patience().as_secs();
        json!({"event": "local-software", "hart": hart, "wait": true, "timeout": timeout})
    }

    #[test]
    fn not_a_client_that_sends_on_and_never_reads() {
        let mut vm = hostile("none", 1);
        let (deaf, mut other) = (vm.qmp(), vm.qmp());
        cap(&vm, 2 << 20);
        deaf.stream().set_nonblocking(true).unwrap();
        let commands = "{\"execute\":\"query-commands\"}".repeat(100);
        // Each round trip is a turn in which the server could have read on.
        let mut refusals = 0;
        while refusals < 400 {
            match deaf.stream().write(commands.as_bytes()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => refusals += 1,
                written => {
                    (refusals, _) = (0, written.unwrap());
                    continue;
                }
            }
            other.call("query-status", json!({}));
        }
        other.call("inject-sse", waited_event(0));
        other.call("quit", json!({}));
        vm.wait().success();
    }

    #[test]
    fn not_a_handler_that_never_completes_among_harts_that_inject_without_end() {
        let mut vm = hostile("flood", 8);
        let mut qmp = vm.qmp();
        cap(&vm, 2 << 20);
        // While anybody waits, the main thread hears of every handler that the flood completes.
        let wait = |_| {
            let mut waiter = vm.qmp();
            waiter.send(json!({"execute": "inject-sse", "arguments": waited_event(1)}).to_string());
            waiter
        };
        let waiters = Vec::from_iter((0..8).map(wait));
        eventually("one hart hangs and the others flood", || {
            let harts = &qmp.call("query-sse", json!({}))["harts"];
            let any = |hart: usize, test: fn(&Value) -> bool| {
                harts[hart]["events"].as_array().unwrap().iter().any(test)
            };
            any(1, |event| event["state"] == "running")
                && (2..8).all(|hart| any(hart, |event| event["completed"].as_u64() > Some(200)))
        });
        for hart in [0, 2, 7, 0] {
            assert_eq!(qmp.call("inject-sse", waited_event(hart))["hart"], hart);
        }
        qmp.call("quit", json!({}));
        for mut waiter in waiters {
            assert!(waiter.result().unwrap_err().desc.contains("the VM ended"));
        }
        vm.wait().success();
    }

    #[test]
    fn not_a_full_pipe_that_takes_both_the_console_and_the_log() {
        let (_unread, mut pipe) = io::pipe().unwrap();
        // SAFETY: the descriptor is open, and no pointer is passed.
        let room = unsafe { libc::fcntl(pipe.as_raw_fd(), libc::F_GETPIPE_SZ) };
        pipe.write_all(&vec![0; room.try_into().unwrap()]).unwrap();

        let dir = temp_dir();
        let socket = dir.path().join("qmp");
        let mut run = hartbreak(&["run", "--cmdline", "act=litter", "--qmp"]);
        run.arg(&socket)
            .args(["--kernel", &files::guest("hostile")]);
        run.stdin(Stdio::null()).stdout(pipe.try_clone().unwrap());
        let mut vm = Direct(run.stderr(pipe).spawn().unwrap());
        let mut qmp = Qmp::connect(&socket);
        qmp.call("inject-sse", waited_event(0));
        qmp.call("quit", json!({}));
        assert!(vm.wait().success());
    }

    #[test]
    fn not_a_program_that_keeps_the_sockets_folder_locked() {
        let dir = temp_dir();
        let folder = File::open(&dir).unwrap();
        folder.lock().unwrap();
        let mut run = hartbreak(&["run", "--kernel", &files::guest("tiny"), "--qmp", "qmp"]);
        Process::run(run.current_dir(&dir)).success();
    }
}
