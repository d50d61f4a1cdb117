//! The console on a terminal, in pipes and in files. None of it depends on the host's profile.

mod on_server {
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use integration::{
        Direct, Qmp, TempDir, eventually, files, hartbreak, json, run, temp_dir, terminal,
    };

    use crate::{keyed, numbered_lines};

    fn command() -> Command {
        hartbreak(&["run", "--kernel", &files::guest("devices")])
    }

    fn modes(terminal: &File) -> [u32; 3] {
        // SAFETY: all zeros is a valid `termios`, and the pointer is to it.
        unsafe {
            let mut mode: libc::termios = std::mem::zeroed();
            assert_eq!(libc::tcgetattr(terminal.as_raw_fd(), &raw mut mode), 0);
            [mode.c_lflag, mode.c_iflag, mode.c_oflag]
        }
    }

    #[test]
    fn the_terminal_is_raw_and_comes_back_however_the_run_ends() {
        let (mut keyboard, inner) = terminal();
        let before = modes(&inner);
        let start = || {
            let vm = Direct(
                command()
                    .stdin(inner.try_clone().unwrap())
                    .stdout(Stdio::null())
                    .spawn()
                    .unwrap(),
            );
            eventually("the terminal is raw", || {
                modes(&inner)[0] & (libc::ICANON | libc::ECHO | libc::ISIG) == 0
            });
            vm
        };
        // Ctrl-C is the guest's, and the escape key works while the guest is stuck.
        for keys in ["\x03q", "dignored\x01x"] {
            let mut vm = start();
            keyboard.write_all(keys.as_bytes()).unwrap();
            assert_eq!(
                (vm.wait().code(), modes(&inner)),
                (Some(0), before),
                "{keys:?}"
            );
        }
        for signal in [libc::SIGTERM, libc::SIGHUP, libc::SIGABRT, libc::SIGSEGV] {
            let mut vm = start();
            // SAFETY: kill touches no memory, and the child is not reaped, so the ID is its own.
            unsafe { libc::kill(vm.0.id().cast_signed(), signal) };
            let status = vm.wait();
            let cause = status.signal().or(status.code().map(|code| code - 128));
            assert_eq!((cause, modes(&inner)), (Some(signal), before));
        }
    }

    /// An interactive shell with job control, on a terminal of its own.
    struct Session {
        keyboard: File,
        inner: File,
        screen: String,
        _shell: Direct,
    }

    impl Session {
        fn new(shell: &str, dir: &TempDir) -> Self {
            let (keyboard, inner) = terminal();
            let stream = || inner.try_clone().unwrap();
            let mut command = Command::new("setsid");
            command.arg("--ctty").args(shell.split(' '));
            command.current_dir(dir).env("HOME", dir.path());
            command.stdin(stream()).stdout(stream()).stderr(stream());
            // SAFETY: it takes no pointer.
            unsafe { libc::fcntl(keyboard.as_raw_fd(), libc::F_SETFL, libc::O_NONBLOCK) };
            Self {
                _shell: Direct(command.spawn().unwrap()),
                keyboard,
                inner,
                screen: String::new(),
            }
        }

        /// Types `keys`, and waits for `answer`.
        #[track_caller]
        fn ask(&mut self, keys: &str, answer: &str) {
            self.keyboard.write_all(keys.as_bytes()).unwrap();
            eventually(&format!("{keys:?} gets {answer:?}"), || {
                let _ = self.keyboard.read_to_string(&mut self.screen);
                self.screen.contains(answer)
            });
            self.screen = self.screen.split_once(answer).unwrap().1.into();
        }

        /// A shell's line editor leaves ISIG on.
        fn is_raw(&self) -> bool {
            modes(&self.inner)[0] & libc::ISIG == 0
        }

        #[track_caller]
        fn foreground(&mut self) {
            self.ask("fg\n", "--kernel");
            eventually("the terminal is raw", || self.is_raw());
            self.ask("e\x03hello.", "\x03hello");
        }
    }

    /// Runs `test` with a shell whose job is a VM, and with that VM's process ID.
    fn with_job(shell: &str, ending: &str, test: impl FnOnce(&mut Session, i32, &mut Qmp)) {
        let dir = temp_dir();
        let mut session = Session::new(shell, &dir);
        let kernel = files::guest("devices");
        let line = format!("hartbreak run --kernel {kernel} --qmp qmp {ending}\n");
        session.ask(&line, "ready");
        let mut qmp = Qmp::connect(dir.path().join("qmp"));
        let thread = &qmp.call("query-cpus-fast", json!({}))[0]["thread-id"];
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap();
        let pid = status.lines().find_map(|line| line.strip_prefix("Tgid:\t"));
        test(&mut session, pid.unwrap().parse().unwrap(), &mut qmp);
        session.ask("\x01x", "");
        qmp.event("SHUTDOWN");
        eventually("the terminal is restored", || !session.is_raw());
    }

    /// Unlike dash, bash sends no SIGCONT to a job that is running.
    #[test]
    fn a_vm_started_in_the_background_takes_input_after_fg() {
        with_job("bash --norc -i", "&", |session, _, _| {
            session.ask("echo $((6 * 7))nd\n", "42nd");
            session.foreground();
        });
    }

    #[test]
    fn a_vm_that_is_stopped_and_sent_to_the_background_leaves_the_terminal_to_the_shell() {
        // dash does not mend the terminal's modes, so it needs a stop that the VM can see coming.
        for (shell, signal) in [
            ("bash --norc -i", libc::SIGSTOP),
            ("dash -i", libc::SIGTSTP),
        ] {
            with_job(shell, "", |session, pid, qmp| {
                let stop = |session: &mut Session| {
                    // SAFETY: kill touches no memory, and the VM is running, so the ID is its own.
                    unsafe { libc::kill(pid, signal) };
                    session.ask("", "Stopped");
                    eventually("the terminal is restored", || !session.is_raw());
                };
                stop(session);
                // The line for `read` lies unread, where the VM could take it, until the gate opens.
                session.ask(
                    "mkfifo gate; bg; echo $((1 + 1))nd; cat gate; read l; echo $l$l\n",
                    "2nd",
                );
                session.ask("typed\n", "typed");
                for _ in 0..3 {
                    assert_eq!(qmp.call("query-status", json!({}))["running"], true);
                }
                fs::write(format!("/proc/{pid}/cwd/gate"), "").unwrap();
                session.ask("", "typedtyped");
                session.foreground();
                stop(session);
                session.foreground();
            });
        }
    }

    #[test]
    fn a_large_paste_arrives_whole_from_a_pipe_or_a_file() {
        let paste = numbered_lines(90);
        let keys = format!("e{paste}.q");
        let mut vm = keyed(&[]);
        vm.send(&keys);
        assert!(vm.wait().success().stdout == format!("ready\n{paste}"));

        let dir = temp_dir();
        fs::write(dir.path().join("keys"), keys).unwrap();
        let output = command()
            .stdin(File::open(dir.path().join("keys")).unwrap())
            .output()
            .unwrap();
        assert!(output.stdout == format!("ready\n{paste}").as_bytes());
    }

    #[test]
    fn a_stalled_reader_loses_nothing_and_delays_no_command() {
        let dir = temp_dir();
        let socket = dir.path().join("qmp").display().to_string();
        let mut vm = Direct(
            command()
                .args(["--qmp", &socket])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap(),
        );
        vm.0.stdin.take().unwrap().write_all(b"fq").unwrap();
        let mut stdout = vm.0.stdout.take().unwrap();
        stdout.read_exact(&mut [0; "ready\n".len()]).unwrap();

        // This guest never idles, so its hart sleeps in a futex only to wait for the reader.
        let mut qmp = Qmp::connect(&socket);
        let thread = qmp.call("query-cpus-fast", json!({}))[0]["thread-id"].clone();
        let call = format!("/proc/{}/task/{thread}/syscall", vm.0.id());
        let mut asleep = 0;
        eventually("the hart waits", || {
            let waiting = fs::read_to_string(&call)
                .unwrap()
                .starts_with(&format!("{} ", libc::SYS_futex));
            asleep = if waiting { asleep + 1 } else { 0 };
            asleep == 10
        });
        qmp.call("stop", json!({}));
        qmp.call("cont", json!({}));

        let mut text = String::new();
        stdout.read_to_string(&mut text).unwrap();
        assert!(text == numbered_lines(20_000) && vm.wait().success());
    }

    #[test]
    fn a_log_is_appended_to_and_its_failure_is_reported() {
        let dir = temp_dir();
        let log = dir.path().join("log").display().to_string();
        fs::write(&log, "earlier\n").unwrap();
        assert_eq!(run(&["--serial", &log]).success().stdout, "");
        let text = fs::read_to_string(&log).unwrap();
        assert!(
            text.starts_with("earlier\nHartbreak") && text.ends_with("Powering off.\n"),
            "{text}"
        );
        run(&["--serial", "/dev/full"]).failure(&["console", "no space left"]);
    }
}
