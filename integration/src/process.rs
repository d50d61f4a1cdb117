//! A child process whose output a test can wait for.

use std::fmt;
use std::io::{Read, Write};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::place;

/// How long any one wait may take. Only a failing test gets there, even on a busy machine.
pub fn patience() -> Duration {
    // A counted host's clock leaps ahead while it waits for a shared file, the more so on a busy
    // machine. There, the limit on the whole batch is what ends a test that hangs.
    Duration::from_secs(match (place::counted(), place::long()) {
        (true, _) => 1_000_000,
        (false, true) => 3000,
        (false, false) => 180,
    })
}

/// Polls until `ready` holds. `what` names the condition in the failure.
#[track_caller]
pub fn eventually(what: &str, mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < patience(), "never happened: {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Default)]
struct Captured {
    bytes: Vec<u8>,
    closed: bool,
}

/// One output of a process, collected by a thread.
#[derive(Default)]
struct Stream {
    captured: Mutex<Captured>,
    grown: Condvar,
}

impl Stream {
    fn collect(mut pipe: impl Read + Send + 'static) -> Arc<Self> {
        let stream = Arc::new(Self::default());
        let shared = Arc::clone(&stream);
        thread::spawn(move || {
            let mut buffer = vec![0; 65536];
            loop {
                let length = pipe.read(&mut buffer).unwrap_or(0);
                let mut captured = shared.captured.lock().unwrap();
                captured.bytes.extend(&buffer[..length]);
                captured.closed = length == 0;
                shared.grown.notify_all();
                if captured.closed {
                    return;
                }
            }
        });
        stream
    }

    /// Waits until `look` finds something. `None` if the stream or our patience ends first.
    fn wait<T>(&self, mut look: impl FnMut(&Captured) -> Option<T>) -> Option<T> {
        let mut found = None;
        let captured = self.captured.lock().unwrap();
        drop(self.grown.wait_timeout_while(captured, patience(), |now| {
            found = look(now);
            found.is_none() && !now.closed
        }));
        found
    }

    /// The next whole line from `*position` on that holds `text`. Moves `position` past it.
    fn line(&self, position: &mut usize, text: &str) -> Option<String> {
        self.wait(|captured| {
            let lines = captured.bytes[*position..].split_inclusive(|&byte| byte == b'\n');
            lines.filter(|line| line.ends_with(b"\n")).find_map(|line| {
                *position += line.len();
                let line = String::from_utf8_lossy(line);
                line.contains(text).then(|| line.trim_end().to_owned())
            })
        })
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.captured.lock().unwrap().bytes).into_owned()
    }
}

/// A running program. Dropping it kills it, and shows its output if the test is failing.
pub struct Process {
    command: String,
    child: Child,
    stdout: Arc<Stream>,
    stderr: Arc<Stream>,
    stdout_seen: usize,
    stderr_seen: usize,
}

impl Process {
    /// Starts `command` with pipes for its three streams.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped());
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = match command.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start {command:?}: {error}"),
        };
        Self {
            command: format!("{command:?}"),
            stdout: Stream::collect(child.stdout.take().unwrap()),
            stderr: Stream::collect(child.stderr.take().unwrap()),
            child,
            stdout_seen: 0,
            stderr_seen: 0,
        }
    }

    /// Runs `command` to its end, with no input.
    #[track_caller]
    pub fn run(command: &mut Command) -> Outcome {
        let mut process = Self::spawn(command);
        process.close_input();
        process.wait()
    }

    /// Waits for a line of standard output that holds `text`, after those already waited for.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        let Some(line) = self.stdout.line(&mut self.stdout_seen, text) else {
            panic!("no line of standard output holds {text:?}");
        };
        line
    }

    /// The same for standard error.
    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> String {
        let Some(line) = self.stderr.line(&mut self.stderr_seen, text) else {
            panic!("no line of standard error holds {text:?}");
        };
        line
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Writes to its standard input.
    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        let stdin = self.child.stdin.as_mut().expect("the input is closed");
        stdin.write_all(input.as_ref()).unwrap();
    }

    /// Ends its standard input.
    pub fn close_input(&mut self) {
        self.child.stdin = None;
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal, such as `libc::SIGTERM`.
    #[track_caller]
    pub fn signal(&mut self, signal: i32) {
        assert!(self.try_signal(signal), "it has ended already");
    }

    /// Sends it a signal, unless it has ended.
    pub fn try_signal(&mut self, signal: i32) -> bool {
        // SAFETY: kill touches no memory, and the child is not reaped, so the ID is still its own.
        self.is_running() && unsafe { libc::kill(self.id().cast_signed(), signal) } == 0
    }

    /// Whether it has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> Outcome {
        for stream in [&self.stdout, &self.stderr] {
            let closed = stream.wait(|captured| captured.closed.then_some(()));
            assert!(closed.is_some(), "it did not end");
        }
        Outcome {
            command: self.command.clone(),
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if it is gone already.
        let _ = self.child.kill();
        let status = self.child.wait();
        if let (true, Ok(status)) = (thread::panicking(), status) {
            let outcome = Outcome {
                command: self.command.clone(),
                status,
                stdout: self.stdout(),
                stderr: self.stderr(),
            };
            eprintln!("{outcome}");
        }
    }
}

/// How a program ended, and all that it printed.
pub struct Outcome {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// The number on the line `NAME NUMBER` of its standard output.
    #[track_caller]
    pub fn figure(&self, name: &str) -> f64 {
        let mut lines = self.stdout.lines();
        let figure =
            lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
        figure.unwrap_or_else(|| panic!("no figure for {name} in:\n{}", self.stdout))
    }

    /// Asserts that it succeeded.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "it failed\n{self}");
        self
    }

    /// Asserts that it failed in good order, with each of `words` on standard error, in any case.
    #[track_caller]
    pub fn failure(self, words: &[&str]) -> Self {
        let orderly = self.status.code().is_some_and(|code| code != 0);
        let orderly = orderly && !self.stderr.contains("panicked");
        assert!(orderly, "expected an orderly failure\n{self}");
        for word in words {
            let said = self.stderr.to_lowercase().contains(&word.to_lowercase());
            assert!(said, "the error should say {word:?}\n{self}");
        }
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "--- {} ({})", self.command, self.status)?;
        for (name, text) in [("output", &self.stdout), ("error", &self.stderr)] {
            let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(6000))..];
            if !tail.is_empty() {
                writeln!(
                    f,
                    "--- the end of its standard {name}:\n{}",
                    tail.trim_end()
                )?;
            }
        }
        Ok(())
    }
}

/// Checks that `text` has these words, in this order.
#[track_caller]
pub fn assert_in_order(text: &str, words: &[&str]) {
    words
        .iter()
        .fold(text, |rest, word| match rest.split_once(word) {
            Some((_, rest)) => rest,
            None => panic!("{word:?} is missing or out of order in:\n{text}"),
        });
}
