//! The files and sockets that commands write to: what they are called, and what they must not harm.
#![cfg(target_arch = "riscv64")]

/// A profile must find its hart busy, however slow the machine.
mod counted {
    mod on_server {
        mod in_use;
        mod spellings;
    }
}

use std::fs;
use std::process::Command;

use integration::{Outcome, Process, TempDir, files, temp_dir};

/// A profile that ends soon.
const PROFILE: &str = "hartbreak profile --qmp qmp --rate 2000 --duration 10ms";

/// A folder to type commands in. It holds a small `kernel` that keeps its hart busy.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(temp_dir());
        fs::copy(files::guest("devices"), folder.path("kernel")).unwrap();
        folder
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-ec", line]).current_dir(&self.0);
        shell
    }

    #[track_caller]
    fn sh(&self, line: &str) -> Outcome {
        Process::run(&mut self.shell(line))
    }

    /// Starts a command, which is killed when the result is dropped.
    fn spawn(&self, line: &str) -> Process {
        Process::spawn(&mut self.shell(&format!("exec {line}")))
    }

    /// Starts `kernel` in a VM that can be saved.
    #[track_caller]
    fn start(&self, options: &str) -> Process {
        let run = "hartbreak run --kernel kernel --memory 32M --disable-ext kvm-pmu";
        let mut vm = self.spawn(&format!("{run} {options}"));
        vm.wait_for("ready");
        vm
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// The names in it, sorted.
    fn list(&self) -> String {
        self.sh("echo $(ls -A)").success().stdout.trim().into()
    }
}
