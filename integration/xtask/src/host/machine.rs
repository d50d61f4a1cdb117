//! The emulated RISC-V computer.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};

use super::parts::Emulator;

/// A kind of RISC-V computer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Profile {
    /// AIA, Sstc and Sscofpmf
    #[default]
    Server,
    /// No AIA, Sstc or Sscofpmf
    Plain,
    /// The server with V, Zacas and Zabha
    Rich,
    /// Sstc and Sscofpmf, but no AIA
    Plic,
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Plain => "plain",
            Self::Rich => "rich",
            Self::Plic => "plic",
        }
    }

    fn board_and_cpu(self) -> (&'static str, &'static str) {
        const AIA: &str = "virt,aia=aplic-imsic,aia-guests=3";
        match self {
            Self::Server => (AIA, "rv64,h=true,sscofpmf=true"),
            Self::Plain => ("virt", "rv64,h=true,sstc=false"),
            Self::Plic => ("virt", "rv64,h=true,sscofpmf=true"),
            Self::Rich => (
                AIA,
                "rv64,h=true,sscofpmf=true,v=true,zacas=true,zabha=true",
            ),
        }
    }
}

/// What to emulate.
#[derive(Args, Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine {
    /// The kind of computer
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub profile: Profile,
    /// Run one instruction per nanosecond, so that times are instruction counts
    #[arg(long)]
    pub counted: bool,
    /// How many CPUs [default: 2, or 1 when counted]
    #[arg(long, value_name = "N")]
    pub cpus: Option<u16>,
    /// How much memory [default: 2G]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<String>,
    /// Further arguments for the emulator.
    #[arg(skip)]
    pub extra: Vec<String>,
}

impl Machine {
    /// The command that boots `kernel` from `firmware`.
    pub fn command(&self, firmware: &Path, kernel: &Path) -> Result<Command> {
        let (board, cpu) = self.profile.board_and_cpu();
        let cpus = self.cpus.unwrap_or(if self.counted { 1 } else { 2 });
        let mut qemu = Emulator::get()?.system()?;
        qemu.args(["-M", board, "-cpu", cpu, "-smp", &cpus.to_string()]);
        qemu.args(["-m", self.memory.as_deref().unwrap_or("2G")]);
        qemu.arg("-bios").arg(firmware).arg("-kernel").arg(kernel);
        qemu.args(&self.extra);
        if self.counted {
            qemu.args(["-icount", "shift=0,sleep=off"]);
        }
        Ok(qemu)
    }
}
