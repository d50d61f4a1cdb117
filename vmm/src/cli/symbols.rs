//! `--symbols`

use std::path::PathBuf;

use crate::inspect::symbols::{
    Error, KernelInfo, MemoryContents, Queries, QueryMemory, SymbolFile, Symbols,
};
use crate::qmp::Client;
use crate::sys::log;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct SymbolOptions {
    /// The guest's ELF, System.map or saved /proc/kallsyms [default: the running kernel's ELF]
    #[arg(long, value_name = "FILE")]
    pub symbols: Option<PathBuf>,
}

impl SymbolOptions {
    pub fn file(&self) -> SymbolFile<'_> {
        SymbolFile(self.symbols.as_deref())
    }

    /// For a command that can do with bare addresses, and says so if it has to.
    pub fn load_if_any(&self, client: &mut Client) -> Result<Symbols, Error> {
        match self.file().load(client) {
            Err(error @ (Error::NoneInKernel(_) | Error::Foreign(_))) => {
                log::warn(error);
                Ok(Symbols::default())
            }
            result => result,
        }
    }
}

impl Queries for Client {
    fn kernel(&mut self) -> Result<KernelInfo, Error> {
        self.query("query-kernel")
            .map_err(|error| Error::Query(error.into()))
    }

    fn memory(&mut self, range: QueryMemory) -> Result<MemoryContents, Error> {
        self.execute("query-memory", range)
            .map_err(|error| Error::Query(error.into()))
    }
}
