//! `--gdb`, with the real gdb.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Command;

use integration::*;

use crate::{assert_unharmed, label, symbol, windows};

/// Starts gdb on a script of one command a line.
fn gdb(vm: &mut Vm, elf: &str, script: &str) -> Process {
    drop(vm.qmp());
    // An emulated host takes long to load gdb for the first time, so that gets a deadline of its own.
    Process::run(Command::new("gdb-multiarch").arg("--version")).success();
    let mut command = Command::new("gdb-multiarch");
    // Without its Python modules it starts several times faster on an emulated host.
    command.arg(format!("--data-directory={}", vm.path("")));
    command.args(["-nx", "-batch", elf, "-ex", "set language c", "-ex"]);
    // By default it gives a reply two seconds.
    command.args([
        &format!("set remotetimeout {}", patience().as_secs()),
        "-ex",
    ]);
    command.arg(format!("target remote {}", vm.path("gdb")));
    command.args(script.lines().flat_map(|line| ["-ex", line.trim()]));
    Process::spawn(&mut command)
}

/// A client that speaks the protocol by itself, and starts a thousand times faster.
pub struct Remote(BufReader<UnixStream>);

impl Remote {
    pub fn connect(vm: &mut Vm) -> Self {
        drop(vm.qmp());
        let stream = UnixStream::connect(vm.path("gdb")).unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        Self(BufReader::new(stream))
    }

    pub fn send(&mut self, packet: &str) {
        let sum = packet.bytes().fold(0, u8::wrapping_add);
        // Some tests expect to be cut off.
        let _ = (self.0.get_mut()).write_all(format!("${packet}#{sum:02x}").as_bytes());
    }

    /// The next reply, with its runs expanded, or `None` if the VMM has hung up.
    pub fn reply(&mut self) -> Option<String> {
        let mut packet = Vec::new();
        self.0.skip_until(b'$').ok()?;
        self.0.read_until(b'#', &mut packet).ok()?;
        packet.pop()?;
        let (mut text, mut bytes) = (String::new(), packet.into_iter());
        while let Some(byte) = bytes.next() {
            match (byte, text.chars().last()) {
                (b'*', Some(last)) => text.extend((29..bytes.next()?).map(|_| last)),
                _ => text.push(byte.into()),
            }
        }
        Some(text)
    }

    #[track_caller]
    pub fn ask(&mut self, packet: &str) -> String {
        self.send(packet);
        self.reply().expect("a reply")
    }

    pub fn pc(&mut self) -> u64 {
        u64::from_str_radix(&self.ask("p20"), 16)
            .unwrap()
            .swap_bytes()
    }
}

mod on_server {
    use super::*;

    #[test]
    fn stops_inside_an_sse_handler_of_the_built_in_guest() {
        let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "idle", "--gdb", "gdb"]);
        vm.wait_for("idle: ready");
        let script = "break *sse_entry
            monitor inject local-software 1
            continue
            info threads
            printf \"hart %d, mode %d, paging %d\\n\", $a6, $priv, $satp != 0
            delete
            stepi 3
            print $pc > &sse_entry && $pc <= (char *)&sse_entry + 12
            monitor inject nonsense
            monitor inject local-software 9
            detach";
        let outcome = gdb(&mut vm, &files::built_in_guest(), script)
            .wait()
            .success();
        assert_in_order(
            &outcome.stdout,
            &[
                "Thread 2 hit Breakpoint 1",
                "(hart 0)",
                "(hart 1, handling local-software)",
                "in sse_entry",
                "hart 1, mode 1, paging 1",
                "$1 = 1",
            ],
        );
        for said in ["hart 1 enters it", "unknown event", "there is no hart 9"] {
            assert!(outcome.stderr.contains(said), "{outcome}");
        }
        vm.wait_for("event local-software on hart 1");
    }

    #[test]
    fn steps_through_atomics_traps_and_events() {
        let mut vm = windows(&["--cpus", "2", "--paused"]);
        let at = |name| format!("{:x} in sound", label(name));
        let script = "print $pc == &_start
            break *sound_reserve thread 2
            continue
            set $counter = (long *)$a0
            set $before = *$counter
            stepi
            print *$counter - $before
            stepi 2
            print $scause
            set $f3 = 2.5
            tbreak *trap_return thread 2
            continue
            stepi
            print $f3
            monitor inject local-software
            stepi
            tbreak *sound_trapped thread 2
            continue
            delete
            break *sound_inside
            ignore $bpnum 5
            continue
            info breakpoints
            print *(long *)8
            detach";
        let outcome = gdb(&mut vm, &files::guest("windows"), script)
            .wait()
            .success();
        assert_in_order(
            &outcome.stdout,
            &[
                "$1 = 1",
                "Thread 2 hit Breakpoint 1",
                &at("sound_stored"),
                "$2 = 1",
                "in on_trap",
                "$3 = 3",
                "in trap_return",
                &at("sound_trapped"),
                "double = 2.5",
                "in event_entry",
                &at("sound_trapped"),
                "already hit 6 times",
            ],
        );
        assert!(
            outcome
                .stderr
                .contains("Cannot access memory at address 0x8"),
            "{outcome}"
        );
        vm.wait_for("local-software on 1");
        // The guest summed its code with a breakpoint in it, so the sum tells nothing here. A patch
        // left in its loop would crash it.
        vm.wait_for("round");
        vm.wait_for("round");
    }

    /// The timer is always due by the time that a step begins.
    #[test]
    fn a_step_takes_no_interrupt() {
        let mut vm = Vm::start(&["--cmdline", "stress", "--gdb", "gdb"]);
        vm.wait_for("stress: ready");
        let (entry, add) = (
            symbol(&files::built_in_guest(), "trap_entry"),
            symbol(&files::built_in_guest(), "this_cpu_add_u64"),
        );
        let mut remote = Remote::connect(&mut vm);
        assert_eq!(remote.ask(&format!("Z0,{add:x},2")), "OK");
        assert!(remote.ask("vCont;c").contains("swbreak"));
        assert_eq!(remote.ask(&format!("z0,{add:x},2")), "OK");
        for _ in 0..40 {
            assert!(remote.ask("vCont;s:1").starts_with("T05"));
            assert_ne!(remote.pc(), entry);
        }
        assert_eq!(remote.ask(&format!("Z0,{entry:x},2")), "OK");
        remote.ask("vCont;c");
        assert_eq!(remote.pc(), entry, "interrupts are back on");
    }

    #[test]
    fn ctrl_c_stops_the_guest_and_a_lost_gdb_frees_it() {
        let mut vm = windows(&["--cpus", "2"]);
        let (dead, mut qmp) = (label("sound_dead"), vm.qmp());
        let mut remote = Remote::connect(&mut vm);
        let code = remote.ask(&format!("m{dead:x},2"));
        let status = qmp.call("query-status", json!({}));
        assert_eq!(status, json!({"running": false, "status": "debug"}));
        vm.cli(&["resume"]).failure(&["gdb has stopped the guest"]);
        assert_eq!(Remote::connect(&mut vm).reply(), None, "one gdb at a time");
        assert_eq!(remote.ask(&format!("Z0,{dead:x},2")), "OK");

        remote.send("vCont;c");
        qmp.event("RESUME");
        remote.0.get_mut().write_all(b"\x03").unwrap();
        assert!(remote.reply().unwrap().starts_with("T02"));
        assert_eq!(remote.ask(&format!("m{dead:x},2")), code);
        remote.send("vCont;c");
        qmp.event("RESUME");
        drop(remote);
        assert_unharmed(&mut vm);
    }

    #[test]
    fn a_breakpoint_outlives_a_reset_and_a_crash_waits_for_a_look() {
        let mut vm = windows(&[]);
        let (once, mut qmp) = (label("once"), vm.qmp());
        let mut remote = Remote::connect(&mut vm);
        assert_eq!(remote.ask(&format!("Z0,{once:x},2")), "OK");
        remote.send("vCont;c");
        qmp.event("RESUME");
        qmp.call("system_reset", json!({}));
        assert!(remote.reply().unwrap().contains("swbreak"));
        assert_eq!(remote.pc(), once);

        assert_eq!(remote.ask("P20=0010000000000000"), "OK");
        assert!(remote.ask("vCont;c").starts_with("T0b"), "SIGSEGV");
        assert_eq!(remote.pc(), 0x1000);
        assert_eq!(remote.ask("vCont;c"), "W05");
        assert_eq!(vm.wait().status.code(), Some(5));
    }

    #[test]
    fn a_stopped_hart_steps_nowhere_and_kill_ends_the_vm() {
        let mut vm = windows(&["--cpus", "2", "--paused"]);
        let mut remote = Remote::connect(&mut vm);
        assert!(remote.ask("vCont;s:2").starts_with("T05"));
        assert_eq!(remote.ask("vKill;1"), "OK");
        assert_eq!(vm.wait().success().stdout, "");
    }

    #[test]
    fn a_bad_client_harms_only_itself() {
        let mut vm = windows(&[]);
        let mut remote = Remote::connect(&mut vm);
        for packet in [
            "m0,8",
            "mffffffffffffffff,8",
            "M10000000,1:00",
            "Z0,0,2",
            "Z0,80200001,2",
        ] {
            assert!(remote.ask(packet).starts_with('E'), "{packet}");
        }
        assert!(remote.ask("m80000000,ffffffff").len() < 40_000);
        assert_eq!(remote.ask("Hg9"), "OK");
        assert!(remote.ask("g").starts_with('E'));
        drop(remote);

        for packet in ["G00", &"x".repeat(100_000)] {
            let mut remote = Remote::connect(&mut vm);
            remote.send(packet);
            vm.wait_for_stderr("disconnected gdb");
        }

        // One that never reads stalls nobody else.
        let mut deaf = Remote::connect(&mut vm);
        (0..100).for_each(|_| deaf.send("m80200000,1000"));
        vm.cli(&["status"]).success();
        drop(deaf);
        assert_unharmed(&mut vm);
    }
}
