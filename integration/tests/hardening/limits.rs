//! Input past a limit is refused, under caps on memory and time that it would otherwise break.

mod on_server {
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::os::unix::fs::FileExt;
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use integration::linux::on_host;
    use integration::{Outcome, Process, Qmp, Vm, eventually, files, json, patience, temp_dir};

    use crate::{cap, hostile};

    fn capped_vm() -> (Vm, Qmp) {
        let mut vm = Vm::start(&["--kernel", &files::guest("tiny"), "--paused"]);
        let qmp = vm.qmp();
        cap(&vm, 2 << 20);
        (vm, qmp)
    }

    fn run_capped(mebibytes: u64, args: &[&str]) -> Outcome {
        let mut prlimit = Command::new("prlimit");
        prlimit.args([&format!("--as={}", mebibytes << 20), "--cpu=120"]);
        Process::run(prlimit.args([&files::hartbreak(), "run"]).args(args))
    }

    #[test]
    fn a_message_is_refused_as_it_passes_a_limit_and_its_rest_is_not_kept() {
        let (_vm, mut qmp) = capped_vm();
        let long = format!("{{\"id\":\"{}", "x".repeat(256 << 10));
        for (start, filler, limit) in [(long, "x", "256 KiB"), ("[".repeat(33), "[", "32 deep")] {
            qmp.send(start);
            let refusal = qmp.result().unwrap_err().desc;
            assert!(refusal.contains(limit), "{refusal}");
            qmp.send(filler.repeat(3 << 20));
            qmp.send([0xff]);
            qmp.call("query-status", json!({}));
        }
    }

    #[test]
    fn clients_and_their_descriptors_are_limited_and_leave_room_for_a_reboot() {
        let (mut vm, mut first) = capped_vm();
        let (pid, file) = (
            format!("--pid={}", vm.id()),
            File::open("/dev/null").unwrap(),
        );
        Process::run(Command::new("prlimit").args([&pid, "--nofile=1024"])).success();
        let hoard = |_| {
            let mut qmp = vm.qmp();
            let mut pass =
                |name: u8| qmp.call_with_fd("getfd", json!({"fdname": name.to_string()}), &file);
            assert!((0..8).all(|name| pass(name).is_ok()));
            assert!(pass(8).unwrap_err().desc.contains("8 descriptors"));
            qmp
        };
        let mut others = Vec::from_iter((1..64).map(hoard));

        let mut extra = Qmp::greeted(vm.connect());
        let refusal = extra.greeting["error"]["desc"].to_string();
        assert!(refusal.contains("64 clients") && extra.receive().is_none());
        first.call("system_reset", json!({}));
        others.pop();
        eventually("the place is free", || {
            Qmp::greeted(vm.connect()).greeting["QMP"].is_object()
        });
    }

    /// A paused VM with both sockets, and a client that has been served.
    fn listening() -> (Vm, Qmp) {
        let tiny = files::guest("tiny");
        let mut vm = Vm::start(&["--kernel", &tiny, "--paused", "--gdb", "gdb"]);
        let qmp = vm.qmp();
        (vm, qmp)
    }

    fn limit_descriptors(vm: &Vm, limit: usize) {
        on_host(&format!("prlimit --pid={} --nofile={limit}:", vm.id()));
    }

    fn connect_gdb(vm: &Vm) -> UnixStream {
        let gdb = UnixStream::connect(vm.path("gdb")).unwrap();
        gdb.set_read_timeout(Some(patience())).unwrap();
        gdb
    }

    #[test]
    fn a_client_is_told_when_the_descriptors_have_run_out() {
        let (mut vm, mut first) = listening();
        let is_free = |fd: &usize| fs::read_link(format!("/proc/{}/fd/{fd}", vm.id())).is_err();
        limit_descriptors(&vm, (0..1024).find(is_free).unwrap());
        vm.signal(libc::SIGSTOP);
        let (waiting, mut gdb) = ([vm.connect(), vm.connect()], connect_gdb(&vm));
        vm.signal(libc::SIGCONT);
        for client in waiting {
            let refusal = Qmp::greeted(client).greeting["error"]["desc"].to_string();
            assert!(refusal.contains("Too many open files"), "{refusal}");
        }
        assert_eq!(gdb.read(&mut [0]).unwrap(), 0);
        vm.wait_for_stderr("turned gdb away: Too many open files");
        vm.cli(&["status"]).failure(&["ulimit -n"]);
        first.call("query-status", json!({}));
        limit_descriptors(&vm, 1024);
        vm.cli(&["status"]).success();
    }

    #[test]
    fn a_client_that_cannot_even_be_told_costs_nothing_and_is_served_later() {
        let (mut vm, _first) = listening();
        // A loop that spins never sleeps, and one that has forgotten the client never wakes.
        let sleeps = |vm: &Vm| {
            let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
            let count = |line: &str| {
                line.strip_prefix("voluntary_ctxt_switches:\t")?
                    .parse()
                    .ok()
            };
            status.lines().find_map(count).unwrap_or(0_u64)
        };
        let while_exhausted = |vm: &mut Vm, connect: fn(&mut Vm) -> UnixStream| {
            limit_descriptors(vm, 3);
            let (client, before) = (connect(vm), sleeps(vm));
            eventually("the loop sleeps", || sleeps(vm) > before + 4);
            limit_descriptors(vm, 1024);
            client
        };
        let _qmp = Qmp::greeted(while_exhausted(&mut vm, Vm::connect)).negotiated();
        let mut gdb = while_exhausted(&mut vm, |vm| connect_gdb(vm));
        let mut acknowledgement = [0];
        gdb.write_all(b"$?#3f").unwrap();
        gdb.read_exact(&mut acknowledgement).unwrap();
        assert_eq!(&acknowledgement, b"+");
    }

    #[test]
    fn a_kernel_that_unpacks_to_32_gib_is_refused() {
        // RFC 8878: a frame with a window of 128 KiB, and blocks that each repeat a byte that often.
        let blocks = [0x02, 0x00, 0x10, 0x13].repeat(1 << 18);
        let dir = temp_dir();
        let path = dir.path().join("bomb").display().to_string();
        fs::write(&path, [&b"\x28\xb5\x2f\xfd\0\x38"[..], &blocks].concat()).unwrap();
        let args = ["--memory", "16M", "--kernel", &path];
        run_capped(1100, &args).failure(&[&path, "more than 512 MiB"]);
        run_capped(64, &args).failure(&[&path, "out of memory"]);
    }

    #[test]
    fn a_snapshot_is_not_believed_about_its_size_or_followed_into_deep_nesting() {
        let dir = temp_dir();
        let path = dir.path().join("snapshot").display().to_string();
        let nested = format!("{{\"vm\":{{\"other\":{}", "[".repeat(1 << 20));
        for (memory, length, cause) in [
            (4096, 1 << 40, "longer than any"),
            (u64::MAX, nested.len() as u64, "instead of"),
            (4096, nested.len() as u64, "malformed"),
        ] {
            let checksum = twox_hash::XxHash64::oneshot(0, nested.as_bytes());
            let fields = [1, memory, length, checksum].map(u64::to_le_bytes);
            fs::write(
                &path,
                [b"HARTBREAKSNAP\r\n\0", fields.as_flattened()].concat(),
            )
            .unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            file.write_all_at(nested.as_bytes(), 8192).unwrap();
            file.set_len(8192 + length).unwrap();
            run_capped(64, &["--restore", &path]).failure(&[&path, cause]);
        }
    }

    #[test]
    fn thousands_of_faults_make_a_page_of_log() {
        let mut vm = hostile("litter", 1);
        vm.qmp().call("quit", json!({}));
        let log = vm.wait().success().stderr;
        let lines = |text| log.lines().filter(|line| line.contains(text)).count();
        let counts = ["neither RAM", "entropy device"].map(lines);
        assert_eq!((counts, log.lines().count()), ([15, 15], 30), "{log}");
    }
}
