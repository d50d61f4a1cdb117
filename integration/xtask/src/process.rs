//! Running other programs, with errors that name them.

use std::env;
use std::ffi::OsStr;
use std::process::{Command, ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub trait Run {
    /// Runs it with its output on our standard error, which keeps standard output for results.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns what it printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(std::io::stderr()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let name = self.get_program().display().to_string();
        let output = self.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start {name}"))?;
        ensure!(output.status.success(), "{name} failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Whether `program` is on the path.
pub fn installed(program: &str) -> bool {
    env::var_os("PATH")
        .is_some_and(|path| env::split_paths(&path).any(|dir| dir.join(program).is_file()))
}

/// A child's status as ours.
pub fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code().and_then(|code| u8::try_from(code).ok());
    code.map_or(ExitCode::FAILURE, ExitCode::from)
}

/// `word`, quoted for a shell.
pub fn quote(word: impl AsRef<OsStr>) -> Result<String> {
    let word = word.as_ref();
    let text = word.to_str();
    let text = text.with_context(|| format!("{} is not UTF-8", word.display()))?;
    Ok(shlex::try_quote(text)?.into_owned())
}
