//! `cargo xtask host` and `cargo xtask firmware`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Args;

use crate::host::{Host, Job, Machine, parts};
use crate::process::quote;
use crate::stage::Stage;

#[derive(Args)]
pub struct OnHost {
    #[command(flatten)]
    host: Host,
    /// Use the binary that users get, in place of the quicker build
    #[arg(long)]
    dist: bool,
    /// Build nothing, and leave hartbreak and its bridge out
    #[arg(long, conflicts_with = "dist")]
    no_build: bool,
    /// Build the small guests too, into $HARTBREAK_FILES/guests
    #[arg(long)]
    guests: bool,
    /// Run as an unprivileged user in group kvm
    #[arg(long)]
    user: bool,
    /// Share a further folder, at its own path
    #[arg(long, value_name = "FOLDER")]
    share: Vec<PathBuf>,
    /// The command [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl OnHost {
    pub fn run(mut self) -> Result<ExitCode> {
        let terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        if self.command.is_empty() {
            ensure!(
                terminal,
                "a shell needs a terminal; give a command after `--`"
            );
            self.command.push("bash".into());
        }
        self.host.bridge &= !self.no_build;
        let stage = match (self.no_build, self.dist) {
            (true, _) => Stage::empty()?,
            (_, true) => Stage::with_hartbreak("dist")?,
            (_, false) => Stage::with_hartbreak("release")?,
        };
        if self.guests {
            stage.add_guests()?;
        }
        let words: Result<Vec<_>> = self.command.iter().map(quote).collect();
        let user = if self.user {
            self.host.as_user()?
        } else {
            String::new()
        };
        let job = Job {
            script: format!("exec {user} {}\n", words?.join(" ")),
            stage: &stage,
            tests: &[],
            shares: &self.share,
            patience: None,
            terminal,
        };
        self.host.announce();
        Ok(self.host.run(&job, &mut io::stdout())?.into())
    }
}

#[derive(Args)]
pub struct OnFirmware {
    #[command(flatten)]
    machine: Machine,
    /// The guest: an ELF, Image or flat file
    #[arg(long, value_name = "FILE")]
    kernel: PathBuf,
    /// Its command line
    #[arg(long, value_name = "TEXT", default_value = "")]
    cmdline: String,
    /// Further arguments for QEMU, which override the profile's
    #[arg(last = true)]
    qemu: Vec<OsString>,
}

impl OnFirmware {
    pub fn run(self) -> Result<ExitCode> {
        let firmware = parts::oracle_firmware()?;
        let mut qemu = self.machine.command(&firmware, &self.kernel)?;
        qemu.args(["-append", &self.cmdline, "-serial", "stdio"]);
        // In our place, so that whoever ends us ends it.
        Err(qemu.args(self.qemu).exec().into())
    }
}
