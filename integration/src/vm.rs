//! The `hartbreak` binary, run as a user would run it.

use std::ops::{Deref, DerefMut};
use std::os::unix::net::UnixStream;
use std::process::Command;

use tempfile::TempDir;

use crate::{Outcome, Process, Qmp, eventually, files};

/// A folder in memory that goes when it is dropped.
pub fn temp_dir() -> TempDir {
    TempDir::with_prefix("hartbreak-").unwrap()
}

/// The command `hartbreak ARGS`.
pub fn hartbreak(args: &[&str]) -> Command {
    let mut command = Command::new(files::hartbreak());
    command.args(args);
    command
}

/// Runs `hartbreak run ARGS` to its end.
#[track_caller]
pub fn run(args: &[&str]) -> Outcome {
    Process::run(hartbreak(&["run"]).args(args))
}

/// A running VM with a control socket. As a [`Process`], its standard output is the console.
pub struct Vm {
    process: Process,
    dir: TempDir,
}

impl Vm {
    /// Starts `hartbreak run --qmp SOCKET ARGS` in a temporary folder of its own.
    #[track_caller]
    pub fn start(args: &[&str]) -> Self {
        let dir = temp_dir();
        let mut command = hartbreak(&["run", "--qmp"]);
        command.arg(dir.path().join("qmp")).args(args);
        let process = Process::spawn(command.current_dir(&dir));
        Self { process, dir }
    }

    /// The path of `name` in its folder, where relative paths among its arguments lead too.
    pub fn path(&self, name: &str) -> String {
        self.dir.path().join(name).display().to_string()
    }

    /// The path of its control socket.
    pub fn socket(&self) -> String {
        self.path("qmp")
    }

    /// A new connection to the control socket, with nothing read from it yet.
    #[track_caller]
    pub fn connect(&mut self) -> UnixStream {
        let mut stream = None;
        eventually("the control socket accepts", || {
            stream = UnixStream::connect(self.socket()).ok();
            assert!(stream.is_some() || self.is_running(), "the VM has ended");
            stream.is_some()
        });
        stream.unwrap()
    }

    /// A new client, ready for commands.
    #[track_caller]
    pub fn qmp(&mut self) -> Qmp {
        Qmp::greeted(self.connect()).negotiated()
    }

    /// Runs `hartbreak ARGS --qmp SOCKET` in its folder.
    #[track_caller]
    pub fn cli(&mut self, args: &[&str]) -> Outcome {
        drop(self.connect());
        let mut command = hartbreak(args);
        Process::run(
            command
                .args(["--qmp", &self.socket()])
                .current_dir(&self.dir),
        )
    }
}

impl Deref for Vm {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Vm {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
