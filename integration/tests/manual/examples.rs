//! Types each page's examples, as a reader would: one command after the other, in one folder.
//! `docs/contributing.md` has the rules.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::panic::catch_unwind;
use std::process::Command;
use std::time::Instant;

use integration::linux::{DISK, Guest, on_host};
use integration::{Process, TempDir, eventually, files, not_run, temp_dir};

use crate::page::{Page, Step};

/// A guest that prints one of these is up, and would run for ever. Other tests see Linux's boot through.
const UP: [&str; 5] = [
    ": ready",
    "Linux version",
    "is stuck",
    " operations, ",
    "round 1",
];

/// Somebody at a shell, with at most one VM.
struct Reader {
    folder: TempDir,
    vm: Option<Process>,
}

impl Reader {
    /// Puts in the folder the files that examples may take for granted.
    fn new(linux: &Guest) -> Self {
        let folder = temp_dir();
        on_host(&format!(
            "cd {}; ln -s \"$HARTBREAK_FILES\"/guests/* .; ln -s built-in guest.elf; ln -s {} Image
            for name in initrd initrd.img initramfs.cpio; do cp {} $name; done
            truncate -s 1M root.ext4 root.img; chown -hR 1000 .",
            folder.path().display(),
            files::linux(),
            linux.initrd(),
        ));
        Self { folder, vm: None }
    }

    /// We are root, so that is what `sudo` leaves us.
    fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("setpriv");
        let line = line.strip_prefix("sudo ").unwrap_or_else(|| {
            shell.args(["--reuid=1000", "--regid=1000", "--groups=kvm"]);
            line
        });
        shell.args(["bash", "-eo", "pipefail", "-c", line]);
        shell.current_dir(&self.folder);
        shell.env("USER", "user").env("HOME", self.folder.path());
        shell
    }

    fn take(&mut self, step: &Step, status: i32) {
        let mut line = step.command.trim_end_matches('&').to_owned();
        if line.starts_with("hartbreak run ") || line == "hartbreak run" {
            return self.start_vm(&line, status);
        }
        if line.starts_with("gdb") {
            // A script stops at its first error, and gdb then fails.
            fs::write(self.folder.path().join("typed"), step.gdb.join("\n")).unwrap();
            // Without its Python modules it starts many times faster on an emulated host.
            line += " --data-directory=. -batch -x typed";
        }
        let outcome = Process::run(&mut self.shell(&line));
        assert_eq!(outcome.status.code(), Some(status), "{outcome}");
    }

    /// Returns when it has ended, or is ready for the next command.
    fn start_vm(&mut self, line: &str, status: i32) {
        self.end_vm();
        let mut vm = Process::spawn(&mut self.shell(&format!("exec {line}")));
        let mut sockets = line.split(' ').filter(|word| word.ends_with(".sock"));
        let socket = sockets
            .next_back()
            .map(|name| self.folder.path().join(name));
        let waits = || line.contains("--paused") && socket.as_ref().unwrap().exists();
        eventually("the guest is up", || {
            let console = vm.stdout();
            // That is all that the `snapshot-fixture` guest prints.
            let up = console.trim() == "?" || UP.iter().any(|text| console.contains(text));
            up || waits() || !vm.is_running()
        });
        if vm.is_running() {
            self.vm = Some(vm);
        } else {
            let outcome = vm.wait();
            assert_eq!(outcome.status.code(), Some(status), "{outcome}");
        }
    }

    fn end_vm(&mut self) {
        if let Some(mut vm) = self.vm.take() {
            vm.try_signal(libc::SIGTERM);
            let outcome = vm.wait();
            // One that was told to quit may have been past catching the signal.
            let late = outcome.status.signal() == Some(libc::SIGTERM);
            assert!(
                late || matches!(outcome.status.code(), Some(0 | 143)),
                "{outcome}"
            );
        }
    }
}

fn follow(page: &Page, linux: &Guest) {
    let mut reader = Reader::new(linux);
    for example in page.examples.iter().filter(|e| e.not_run.is_none()) {
        let start = Instant::now();
        let (last, others) = example.steps.split_last().expect("it has no command");
        others.iter().for_each(|step| reader.take(step, 0));
        reader.take(last, example.status);
        println!(
            "{}:{} took {:.1?}",
            page.name,
            example.line,
            start.elapsed()
        );
    }
    reader.end_vm();
}

mod on_server {
    use super::*;

    mod as_root {
        mod alone {
            /// So that no example's timeout depends on this machine's speed.
            mod counted {
                use crate::examples::*;

                #[test]
                fn the_examples_work() {
                    let linux = Guest::new(DISK, "");
                    let mut pages = Page::all();
                    pages.retain(|page| page.examples.iter().any(|e| e.not_run.is_none()));
                    assert!(pages.iter().any(|page| page.name == "docs/cli.md"));
                    pages.retain(|page| catch_unwind(|| follow(page, &linux)).is_err());
                    let failed: Vec<_> = pages.iter().map(|page| &page.name).collect();
                    assert!(failed.is_empty(), "{failed:?}");
                }
            }
        }
    }

    /// Ends as not run, so that the summary lists them.
    #[test]
    fn the_other_examples_at_least_parse() {
        let (mut listed, empty) = (Vec::new(), temp_dir());
        for page in Page::all() {
            for example in &page.examples {
                let Some(reason) = &example.not_run else {
                    continue;
                };
                listed.push(format!("{}:{} ({reason})", page.name, example.line));
                for step in &example.steps {
                    let line = step.command.trim_start_matches("sudo ");
                    let line = line.split_once(" -- ").map_or(line, |(_, rest)| rest);
                    // With no descriptor to spare, it can read its arguments and do nothing more.
                    let check = match line.strip_prefix("hartbreak ") {
                        Some(rest) => format!(
                            "prlimit --nofile=3 hartbreak {}; [ $? -le 1 ]",
                            rest.trim_end_matches('&')
                        ),
                        None => format!("set -n\n{line}"),
                    };
                    let mut bash = Command::new("bash");
                    Process::run(bash.args(["-c", &check]).current_dir(&empty)).success();
                }
            }
        }
        not_run(&format!("only parsed: {}", listed.join(", ")));
    }
}
