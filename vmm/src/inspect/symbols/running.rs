//! The symbols of a running kernel: those of a given file, or else its own.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Error, Problem, Symbol, Symbols};
use crate::boot::Source;
use crate::sys::log;

/// The reply to `query-kernel`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct KernelInfo {
    /// Each hart's `stvec`, which shows where the kernel has moved to.
    pub trap_vectors: Vec<u64>,
    #[serde(flatten)]
    pub symbols: KernelSymbols,
}

/// The arguments of `query-memory`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct QueryMemory {
    pub address: u64,
    pub size: u64,
}

impl QueryMemory {
    pub const MAX_SIZE: u64 = 64 << 10;
}

/// The reply to `query-memory`, which ends before the first address that is not mapped.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct MemoryContents {
    #[serde(with = "hex")]
    pub data: Vec<u8>,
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
    /// The kernel came through a pipe, or in a snapshot, or its file has been rewritten since.
    Gone,
}

/// A running VM, as its control socket shows it.
pub trait Queries {
    fn kernel(&mut self) -> Result<KernelInfo, Error>;
    fn memory(&mut self, range: QueryMemory) -> Result<MemoryContents, Error>;
}

/// The file that the user gave, if any.
#[derive(Clone, Copy)]
pub struct SymbolFile<'a>(pub Option<&'a Path>);

impl SymbolFile<'_> {
    /// The symbols, at the addresses where the guest now has them. If none were asked for and the
    /// kernel has none, the error is [`Error::NoneInKernel`], and if they are not its own,
    /// [`Error::Foreign`].
    pub fn load(&self, vm: &mut dyn Queries) -> Result<Symbols, Error> {
        let given = self.0.map(Symbols::open).transpose()?;
        let kernel = vm.kernel()?;
        let mut symbols = given.map_or_else(|| kernel.symbols.load(), Ok)?;
        self.fit(&mut symbols, &kernel.trap_vectors, vm)?;
        Ok(symbols)
    }

    /// The symbols that are true of a span of time which began with `earlier` and ends now: a
    /// kernel may have booted or been replaced, and modules may have come and gone.
    pub fn reload(&self, earlier: &Symbols, vm: &mut dyn Queries) -> Symbols {
        let mut symbols = earlier.clone();
        let fitted = vm
            .kernel()
            .and_then(|kernel| self.fit(&mut symbols, &kernel.trap_vectors, vm));
        match fitted {
            Ok(()) => {
                let before = BTreeSet::from_iter(&earlier.modules);
                symbols.modules.retain(|symbol| before.contains(symbol));
                symbols
            }
            // The guest has powered off.
            Err(Error::Query(_)) => earlier.clone(),
            Err(error) => {
                log::warn(error);
                Symbols::default()
            }
        }
    }

    /// Moves the symbols to where the kernel runs, checks that they are its own, and adds its modules.
    fn fit(
        &self,
        symbols: &mut Symbols,
        vectors: &[u64],
        vm: &mut dyn Queries,
    ) -> Result<(), Error> {
        // Before a kernel has a trap vector, it shows nothing to compare with.
        if symbols.is_empty() || vectors.iter().all(|&stvec| stvec == 0) {
            return Ok(());
        }
        let memory = &mut |address, size| read_memory(vm, address, size);
        if !symbols.relocate(vectors) {
            // A bare-metal guest may have a second handler, or have crashed with a wild `stvec`.
            // Only code outside the file that was loaded shows that it has started another kernel.
            let mut is_foreign = self.0.is_some() || symbols.is_linux();
            for &stvec in vectors.iter().filter(|&&stvec| symbols.at(stvec).is_none()) {
                is_foreign |= !memory(stvec, 1)?.is_empty();
            }
            if is_foreign {
                return Err(Error::Foreign("its trap vector is not theirs"));
            }
        }
        if symbols.is_of_another_linux(memory)? {
            return Err(Error::Foreign("its system calls are not where they say"));
        }
        symbols.read_modules(memory)
    }
}

fn read_memory(vm: &mut dyn Queries, address: u64, size: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    while let left @ 1.. = size.saturating_sub(bytes.len() as u64) {
        let arguments = QueryMemory {
            address: address.wrapping_add(bytes.len() as u64),
            size: left.min(QueryMemory::MAX_SIZE),
        };
        let MemoryContents { data } = vm.memory(arguments)?;
        if data.is_empty() {
            break;
        }
        bytes.extend(data);
    }
    Ok(bytes)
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
                    "it came from a pipe or a snapshot, or its file has been rewritten".into(),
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
