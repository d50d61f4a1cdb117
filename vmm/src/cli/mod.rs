//! The command line. Apart from `run`, `check` and `bridge`, each command is a client of the control socket.

mod backtrace;
mod bridge;
mod check;
mod endpoint;
mod exact;
mod inject;
mod job;
mod profile;
mod run;
mod snapshot;
mod status;
mod storm;
mod symbols;

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use clap::Parser;

use self::bridge::BridgeAction;
use self::run::RunOptions;
use crate::qmp::{Client, ClientError};
use crate::sys::log;

/// Any error ends the program with its message, so commands need not tell them apart.
type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A VMM for RISC-V KVM hosts that gives guests a non-maskable interrupt
#[derive(Debug, Parser)]
#[command(
    name = "hartbreak",
    defer = true,
    version,
    after_help = "Start with `hartbreak check`, then `hartbreak run`."
)]
pub enum Command {
    /// Run a VM
    Run(Box<RunOptions>),
    /// Say what this host can do, and how to fix what it lacks
    Check,
    /// Give unmodified guests standard SSE on a stock kernel
    #[command(subcommand)]
    Bridge(BridgeAction),
    /// Raise an event in a running VM
    Inject(inject::Inject),
    /// Sample a running guest from outside, and list its busiest functions
    Profile(profile::Profile),
    /// Print every hart's stack
    Backtrace(backtrace::Backtrace),
    /// Show a VM's state and its events
    Status(status::Status),
    /// Save a VM to a file, for `hartbreak run --restore`
    Snapshot(snapshot::Snapshot),
    /// Write a guest's memory and registers as an ELF core file
    Dump(snapshot::Destination),
    /// Drop a crashed kernel's event registrations and handlers, for the kernel that follows it
    Takeover(Target),
    /// Stop a VM's harts, devices and clock
    Pause(Target),
    /// Let a paused VM go on
    Resume(Target),
    /// Restart a VM's guest, as a reset button would
    Reset(Target),
    /// End a VM at once
    Quit(Target),
}

// Names the VM that a command is for. A doc comment here would replace each command's summary.
#[derive(Debug, clap::Args)]
pub struct Target {
    /// The VM's control socket
    #[arg(long, value_name = "SOCKET", value_parser = endpoint::parser(endpoint::qmp_client))]
    qmp: PathBuf,
}

impl Target {
    fn connect(&self) -> std::result::Result<Client, ClientError> {
        Client::connect(&self.qmp)
    }
}

/// Returns the exit status.
pub fn main() -> u8 {
    Command::parse().run().unwrap_or_else(|error| {
        log::warn(error);
        1
    })
}

impl Command {
    fn run(self) -> Result<u8> {
        match self {
            Self::Run(options) => return options.run(),
            Self::Check => return verdict(check::check()),
            Self::Bridge(action) => return verdict(action.run()?),
            Self::Inject(inject) => inject.run()?,
            Self::Profile(profile) => profile.run()?,
            Self::Backtrace(backtrace) => backtrace.run()?,
            Self::Status(status) => status.run()?,
            Self::Snapshot(snapshot) => snapshot.run()?,
            Self::Dump(destination) => destination.dump()?,
            Self::Takeover(vm) => snapshot::take_over(&vm)?,
            Self::Pause(vm) => vm.connect()?.run("stop")?,
            Self::Resume(vm) => vm.connect()?.run("cont")?,
            Self::Reset(vm) => vm.connect()?.run("system_reset")?,
            Self::Quit(vm) => vm.connect()?.run("quit")?,
        }
        Ok(0)
    }
}

fn verdict((report, well): (String, bool)) -> Result<u8> {
    print(&report).map(|()| u8::from(!well))
}

/// Writes lines to standard output, with nothing in them that a terminal would act on. A reader
/// that has seen enough, like `head`, is no error.
fn print(text: &str) -> Result {
    print_to(std::io::stdout(), text)
}

fn print_to(mut stream: impl Write, text: &str) -> Result {
    let lines: String = text
        .lines()
        .map(|line| log::printable(line) + "\n")
        .collect();
    match stream.write_all(lines.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_definition_is_consistent() {
        super::Command::command().debug_assert();
    }

    #[test]
    fn each_command_has_the_summary_that_the_list_gives_it() {
        let summaries = |all: &clap::Command| {
            Vec::from_iter(all.get_subcommands().map(|one| one.get_about().cloned()))
        };
        let mut all = super::Command::command().disable_help_subcommand(true);
        let listed = summaries(&all);
        all.build();
        assert_eq!(summaries(&all), listed);
    }
}
