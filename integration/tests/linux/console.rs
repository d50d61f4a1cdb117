//! The console on a terminal, in pipes and in files. None of it depends on the host's profile.

mod on_server {
    use std::fs::{self, File};
    use std::io::{Read, Write};
    use std::os::fd::AsRawFd;
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use integration::{Direct, Qmp, eventually, files, hartbreak, json, run, temp_dir, terminal};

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
