//! A guest's symbols: from a name to its addresses, and back.
//!
//! Names come from a file that we do not trust. They are made printable as they are read.

mod elf;
mod frames;
mod linux;
mod map;
mod running;
#[cfg(test)]
mod tests;

use std::fmt;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::arch::layout::{KERNEL_BASE, PAGE_SIZE};
use crate::boot::{self, Source};
use crate::sys::{log, units};
pub use frames::Frame;
pub use running::{KernelInfo, KernelSymbols, MemoryContents, Queries, QueryMemory, SymbolFile};

/// The most that a symbol of no stated size covers. A wider gap is a hole in the address space, of
/// which it gets one page.
const MAX_GUESSED_SIZE: u64 = 256 << 10;
/// A longer name is cut short. Linux allows 512 bytes.
const MAX_NAME: usize = 1024;
/// Ten times those of a kernel with every module loaded.
const MAX_SYMBOLS: usize = 4_000_000;
/// Where traps enter the built-in guest (two), Linux, kvm-unit-tests and xv6.
const TRAP_ENTRIES: [&str; 5] = [
    "trap_entry",
    "sse_entry",
    "handle_exception",
    "exception_vectors",
    "kernelvec",
];

/// What linker scripts call the first address after code or data, beside `__*_text_end`.
const END_MARKERS: [&str; 9] = [
    "_etext",
    "_einittext",
    "__exittext_end",
    "__init_end",
    "_edata",
    "_end",
    "etext",
    "edata",
    "end",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(#[from] boot::Error),
    #[error("cannot take symbols from {0}: {1}")]
    File(String, Problem),
    #[error(transparent)]
    Query(Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "the running kernel has no symbols ({0}); give --symbols with its ELF, its System.map or a saved /proc/kallsyms"
    )]
    NoneInKernel(String),
    #[error(
        "the symbols are of another build than the kernel that is running ({0}); give --symbols with its own ELF, System.map or /proc/kallsyms"
    )]
    Foreign(&'static str),
    #[error("there is no symbol {0:?}{1}")]
    Unknown(String, String),
    #[error("{0:?} names several symbols; give a longer name or an address: {1}")]
    Ambiguous(String, String),
    #[error("bad offset in {0:?}: {1}")]
    Offset(String, String),
}

/// What is wrong with a symbol file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error(transparent)]
    Unreadable(#[from] boot::Problem),
    #[error(
        "it is Debian's stub System.map, which lists no symbols; save /proc/kallsyms in the guest as root, or take the real one from the linux-image-*-dbg package"
    )]
    DebianStub,
    #[error(
        "every address in it is zero, as /proc/kallsyms shows them to other users; save it as root, with kernel.kptr_restrict below 2"
    )]
    Hidden,
    #[error(
        "it lists no symbols; give an ELF that is not stripped, a System.map or a saved /proc/kallsyms"
    )]
    Empty,
    #[error(
        "it is neither an ELF file nor a list of symbols; for a Linux Image, give its vmlinux, its System.map or a saved /proc/kallsyms"
    )]
    Binary,
    #[error("it is UTF-16; save it as UTF-8")]
    Utf16,
    #[error("line {0} is not `ADDRESS TYPE NAME`, as those of System.map and /proc/kallsyms are")]
    Line(usize),
    #[error("it lists more than {MAX_SYMBOLS} symbols, which no kernel has")]
    TooMany,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Symbol {
    pub name: String,
    pub start: u64,
    /// A file may leave this 0. In a [`Symbols`], such a symbol reaches to the next.
    pub size: u64,
    /// How far its section goes on, if it has no size and the file has sections.
    #[serde(default, rename = "max-size", skip_serializing_if = "Option::is_none")]
    max_size: Option<u64>,
}

impl Symbol {
    fn new(name: &str, start: u64, size: u64) -> Option<Self> {
        // The assembler's local labels, and the psABI's marks for code and data.
        // Linux puts a prefix to every name in its EFI stub and its early boot code.
        let mut prefixes = ["__efistub_", "__pi_"].into_iter();
        let bare = prefixes.find_map(|prefix| name.strip_prefix(prefix));
        let bare = bare.unwrap_or(name);
        if name.is_empty() || bare.starts_with('$') || bare.starts_with(".L") {
            return None;
        }
        let name = &name[..name.floor_char_boundary(MAX_NAME)];
        let plain = match rustc_demangle::try_demangle(name) {
            Ok(demangled) => {
                // Back references let a short name stand for a megabyte. This fails at the cut.
                let mut text = [0; MAX_NAME];
                let mut room = &mut text[..];
                let _ = write!(room, "{demangled:#}");
                let length = MAX_NAME - room.len();
                String::from_utf8_lossy(&text[..length]).into_owned()
            }
            Err(_) => String::new(),
        };
        let name = if plain.is_empty() { name } else { &plain };
        Some(Self {
            name: log::printable(&name[..name.floor_char_boundary(MAX_NAME)]),
            start,
            size,
            max_size: None,
        })
    }

    fn is_end_marker(&self) -> bool {
        let ends_text = self.name.starts_with("__") && self.name.ends_with("_text_end");
        self.size == 0 && (ends_text || END_MARKERS.contains(&&*self.name))
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.size)
    }
}

/// An address, shown as `name+0x12` if it has a symbol.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a>(u64, Option<&'a Symbol>);

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match *self {
            Self(address, Some(symbol)) => format!("{}+{:#x}", symbol.name, address - symbol.start),
            Self(address, None) => format!("{address:#x}"),
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Symbols {
    all: Vec<Symbol>,
    /// The indices of those that name addresses, in their order: no aliases, and no labels within a function.
    naming: Vec<usize>,
    /// The functions of Linux's loaded modules, in the order of their addresses.
    modules: Vec<Symbol>,
}

impl Symbols {
    /// Reads an ELF file, a System.map or a saved /proc/kallsyms, compressed or not.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let source = boot::open_unpacked("the symbol file", path)?;
        Self::read(&source).map_err(|problem| Error::File(format!("{path:?}"), problem))
    }

    /// The same from a file's bytes.
    pub fn parse(bytes: impl Into<std::borrow::Cow<'static, [u8]>>) -> Result<Self, Problem> {
        Self::read(&Source::from_bytes(String::new(), bytes.into()))
    }

    fn read(source: &Source) -> Result<Self, Problem> {
        let head = source.head()?;
        let symbols = if head.starts_with(&object::elf::ELFMAG) {
            elf::read(source)?
        } else {
            map::check_head(&head)?;
            map::read(&source.read(0, source.len())?)?
        };
        if symbols.is_empty() {
            return Err(Problem::Empty);
        }
        Ok(Self::new(symbols))
    }

    fn new(mut all: Vec<Symbol>) -> Self {
        // Of several names for one address, a function's beats a linker script's `__x_start`.
        let rank = |symbol: &Symbol| {
            let bound = ["_start", "_begin", "_end", "text"]
                .iter()
                .any(|end| symbol.name.ends_with(end));
            let bound = symbol.name.starts_with('_') && bound;
            (symbol.size == 0, symbol.is_end_marker(), bound)
        };
        all.sort_by(|a, b| a.start.cmp(&b.start).then_with(|| rank(a).cmp(&rank(b))));
        let (mut naming, mut covered, mut index) = (Vec::new(), 0, 0);
        while let Some(start) = all.get(index).map(|symbol| symbol.start) {
            let aliases = all[index..]
                .iter()
                .take_while(|symbol| symbol.start == start);
            let next = index + aliases.count();
            let gap = all.get(next).map_or(u64::MAX, |next| next.start - start);
            if all[index].size > 0 || (start >= covered && !all[index].is_end_marker()) {
                naming.push(index);
            }
            for symbol in all[index..next]
                .iter_mut()
                .filter(|symbol| symbol.size == 0)
            {
                symbol.size = match symbol.max_size {
                    Some(max_size) => gap.min(max_size),
                    None if gap <= MAX_GUESSED_SIZE => gap,
                    None => PAGE_SIZE,
                };
            }
            (covered, index) = (covered.max(all[index].range().end), next);
        }
        Self {
            all,
            naming,
            modules: Vec::new(),
        }
    }

    /// Every symbol.
    pub fn iter(&self) -> impl Iterator<Item = &Symbol> {
        self.all.iter().chain(&self.modules)
    }

    /// The symbol that covers an address.
    pub fn at(&self, address: u64) -> Option<&Symbol> {
        let own = (self.naming).partition_point(|&index| self.all[index].start <= address);
        let own = self.naming[..own].last().map(|&index| &self.all[index]);
        let loaded = (self.modules).partition_point(|symbol| symbol.start <= address);
        let mut nearest = own.into_iter().chain(self.modules[..loaded].last());
        nearest.find(|symbol| symbol.range().contains(&address))
    }

    pub fn place(&self, address: u64) -> Place<'_> {
        Place(address, self.at(address))
    }

    /// The one symbol with this name, or else with a Rust path that ends in it.
    pub fn find(&self, name: &str) -> Result<&Symbol, Error> {
        let name = name.trim();
        let (tail, lower) = (format!("::{name}"), name.to_lowercase());
        let those =
            |test: &dyn Fn(&str) -> bool| Vec::from_iter(self.iter().filter(|s| test(&s.name)));
        let list = |symbols: &[&Symbol]| {
            let first = symbols.iter().take(8);
            Vec::from_iter(first.map(|s| format!("{} ({:#x})", s.name, s.start))).join(", ")
        };
        let mut found = those(&|other| other == name);
        if found.is_empty() {
            found = those(&|other| other.ends_with(&tail));
        }
        found.dedup_by_key(|symbol| symbol.start);
        match found[..] {
            [symbol] => Ok(symbol),
            [] => {
                let hint = match &those(&|other| other.to_lowercase().contains(&lower))[..] {
                    [] => "; check the spelling, and that the function is not inlined".into(),
                    alike => format!("; some that are like it: {}", list(alike)),
                };
                Err(Error::Unknown(name.into(), hint))
            }
            _ => Err(Error::Ambiguous(name.into(), list(&found))),
        }
    }

    /// The address that `ADDRESS`, `SYMBOL` or `SYMBOL+OFFSET` stands for. Linux's `/SIZE` may follow.
    pub fn resolve(&self, text: &str) -> Result<u64, Error> {
        if let Some(address) = Self::address(text) {
            return Ok(address);
        }
        let (name, offset) = text
            .rsplit_once('+')
            .filter(|(_, offset)| !offset.contains('>'))
            .unwrap_or((text, "0"));
        let bad = |problem| Error::Offset(text.into(), problem);
        let offset = offset.split_once('/').map_or(offset, |(offset, _)| offset);
        let offset = units::parse_number(offset).map_err(bad)?;
        let address = self.find(name)?.start.checked_add(offset);
        address.ok_or_else(|| bad("it is too large".into()))
    }

    /// The address, if `text` is one and so needs no symbols: a number, or 16 bare hexadecimal
    /// digits as Linux prints them.
    pub fn address(text: &str) -> Option<u64> {
        let bare = u64::from_str_radix(text.trim(), 16).ok();
        bare.filter(|_| text.trim().len() == 16)
            .or_else(|| units::parse_number(text).ok())
    }

    /// Moves the symbols to where the kernel runs, given its harts' `stvec`. Returns false if they
    /// seem to be of another kernel, and then leaves them as they are.
    pub fn relocate(&mut self, trap_vectors: &[u64]) -> bool {
        let vectors = Vec::from_iter(
            trap_vectors
                .iter()
                .map(|stvec| stvec & !3)
                .filter(|&base| base != 0),
        );
        let entries = Vec::from_iter(self.iter().filter(|s| TRAP_ENTRIES.contains(&&*s.name)));
        // A kernel moves by whole pages. One with no trap entry that we know is where it was
        // linked, or else was linked at 0 and is where we put such kernels.
        let by_entry = vectors
            .iter()
            .flat_map(|vector| entries.iter().map(|entry| vector.wrapping_sub(entry.start)))
            .filter(|shift| shift % PAGE_SIZE == 0);
        let fits = |shift: &u64| {
            let mut linked = vectors.iter().map(|vector| vector.wrapping_sub(*shift));
            linked.any(|at| {
                self.at(at)
                    .is_some_and(|symbol| entries.is_empty() || symbol.start == at)
            })
        };
        let Some(shift) = by_entry
            .chain([0, KERNEL_BASE].into_iter().filter(fits))
            .next()
        else {
            return vectors.is_empty();
        };
        if shift != 0 {
            for symbol in &mut self.all {
                symbol.start = symbol.start.wrapping_add(shift);
            }
            self.naming.sort_by_key(|&index| self.all[index].start);
        }
        true
    }
}
