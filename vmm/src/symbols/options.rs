//! `--symbols`, and the running kernel's own symbols in its absence.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, Problem, Symbol, Symbols};
use crate::boot::Source;
use crate::log;
use crate::qmp::Client;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SymbolOptions {
    /// The guest's ELF, System.map or saved /proc/kallsyms [default: the running kernel's ELF]
    #[arg(long, value_name = "FILE")]
    pub symbols: Option<PathBuf>,
}

/// The reply to `query-kernel`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct KernelInfo {
    /// Each hart's `stvec`, which shows where the kernel has moved to.
    pub trap_vectors: Vec<u64>,
    #[serde(flatten)]
    pub symbols: KernelSymbols,
}

/// Where the running kernel's symbols are to be had.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(tag = "source", rename_all = "kebab-case")]
pub enum KernelSymbols {
    BuiltIn {
        symbols: Vec<Symbol>,
    },
    /// `path` leads through the VMM's descriptor, so a rebuild since the launch does not mislead.
    File {
        name: String,
        path: PathBuf,
        inode: u64,
    },
    /// The kernel came through a pipe, or in a snapshot.
    Gone,
}

impl SymbolOptions {
    /// The symbols, at the addresses where the guest now has them. If none were asked for and the
    /// kernel has none, the error is [`Error::NoneInKernel`].
    pub fn load(&self, client: &mut Client) -> Result<Symbols, Error> {
        let given = self.symbols.as_deref().map(Symbols::open).transpose()?;
        let kernel: KernelInfo = client.query("query-kernel")?;
        let mut symbols = given.map_or_else(|| kernel.symbols.load(), Ok)?;
        if !symbols.relocate(&kernel.trap_vectors) {
            log::warn(
                "the guest's trap vector is not where the symbols have one, so names may be wrong; \
                 check that they come from this very build of the kernel",
            );
        }
        Ok(symbols)
    }

    /// The same for a command that can do with bare addresses, and says so if it has to.
    pub fn load_if_any(&self, client: &mut Client) -> Result<Symbols, Error> {
        match self.load(client) {
            Err(error @ Error::NoneInKernel(_)) => {
                log::warn(error);
                Ok(Symbols::default())
            }
            result => result,
        }
    }
}

impl KernelSymbols {
    pub fn built_in(elf: &'static [u8]) -> Result<Self, Problem> {
        let symbols = super::elf::read(&Source::from_bytes(String::new(), elf.into()))?;
        Ok(Self::BuiltIn { symbols })
    }

    fn load(self) -> Result<Symbols, Error> {
        let (name, path, inode) = match self {
            Self::BuiltIn { symbols } => return Ok(Symbols::new(symbols)),
            Self::Gone => {
                return Err(Error::NoneInKernel(
                    "it came from a pipe or a snapshot".into(),
                ));
            }
            Self::File { name, path, inode } => (name, path, inode),
        };
        let lacking = |why: &str| Error::NoneInKernel(format!("{name:?} {why}"));
        if !path.metadata().is_ok_and(|file| file.ino() == inode) {
            return Err(lacking("is out of this process's reach"));
        }
        Symbols::open(&path).map_err(|error| match error {
            Error::File(_, Problem::Empty) => lacking("is stripped"),
            Error::File(_, Problem::Binary | Problem::Line(_)) => lacking("is not an ELF file"),
            Error::File(_, problem) => lacking(&format!("is unfit: {problem}")),
            error => error,
        })
    }
}
