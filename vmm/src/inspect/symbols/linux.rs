//! What a running Linux tells of its own symbols: whether a file is of its build, and the
//! functions of its modules. All of it comes from guest memory, which we do not trust.

use std::collections::BTreeSet;

use object::read::elf::Sym;
use object::{LittleEndian as Le, elf};

use super::{Error, Symbols};

/// Reads so many bytes at a virtual address, or those before the first that is not mapped.
pub type Memory<'a> = &'a mut dyn FnMut(u64, u64) -> Result<Vec<u8>, Error>;

/// Every version for RISC-V has more system calls than this.
const SYSTEM_CALLS: usize = 256;
/// `struct module` has about 150 words.
const MODULE_WORDS: usize = 256;
const SYMBOL_BYTES: u64 = size_of::<elf::Sym64<Le>>() as u64;
/// Debian builds about half as many.
const MAX_MODULES: usize = 8192;
/// For the tables of all modules together, and the names taken from them: symbols can share one
/// long name, so small tables could otherwise fill memory.
const MAX_BYTES: u64 = 256 << 20;

fn words(memory: Memory, address: u64, count: usize) -> Result<Vec<u64>, Error> {
    let bytes = memory(address, 8 * count as u64)?;
    let words = bytes.as_chunks().0.iter();
    Ok(words.map(|&word| u64::from_le_bytes(word)).collect())
}

impl Symbols {
    fn linux_variable(&self, name: &str) -> Option<u64> {
        let find = |name: &str| self.all.iter().find(|symbol| symbol.name == name);
        find("linux_banner")
            .and(find(name))
            .map(|found| found.start)
    }

    pub(super) fn is_linux(&self) -> bool {
        self.linux_variable("linux_banner").is_some()
    }

    /// Whether `sys_call_table` contradicts these symbols. Its entries point all over the kernel's
    /// code, so in another build some fall inside a function. A few may be hooks, outside it.
    pub(super) fn is_of_another_linux(&self, memory: Memory) -> Result<bool, Error> {
        let Some(table) = self.linux_variable("sys_call_table") else {
            return Ok(false);
        };
        let entries = words(memory, table, SYSTEM_CALLS)?.into_iter();
        let offsets = Vec::from_iter(entries.filter_map(|at| Some(at - self.at(at)?.start)));
        Ok(offsets.len() < SYSTEM_CALLS / 2 || offsets.iter().any(|&offset| offset != 0))
    }

    /// Follows the list `modules`, and takes the functions from each module's own symbol table.
    pub(super) fn read_modules(&mut self, memory: Memory) -> Result<(), Error> {
        self.modules.clear();
        let Some(head) = self.linux_variable("modules") else {
            return Ok(());
        };
        let (mut seen, mut budget) = (BTreeSet::from([head]), MAX_BYTES);
        let mut next = words(memory, head, 1)?.pop();
        while let Some(link) = next.filter(|&link| seen.insert(link) && seen.len() < MAX_MODULES) {
            let module = words(memory, link, MODULE_WORDS)?;
            next = module.first().copied();
            let Some(kallsyms) = find_kallsyms(&module) else {
                continue;
            };
            let [symbols, count, names, types] = words(memory, kallsyms, 4)?[..] else {
                continue;
            };
            let sizes = [table_bytes(count), types.wrapping_sub(names)];
            let Some(left) = sizes.into_iter().try_fold(budget, u64::checked_sub) else {
                continue;
            };
            budget = left;
            let (symbols, names) = (memory(symbols, sizes[0])?, memory(names, sizes[1])?);
            let symbols: &[elf::Sym64<Le>] =
                object::pod::slice_from_all_bytes(&symbols).unwrap_or_default();
            let functions = symbols
                .iter()
                .filter(|symbol| symbol.st_type() == elf::STT_FUNC && symbol.st_size(Le) > 0)
                .filter_map(|symbol| super::elf::convert(symbol, &names));
            self.modules.extend(functions.take_while(|function| {
                budget = budget.saturating_sub(function.name.len() as u64);
                budget > 0
            }));
        }
        self.modules.sort_by_key(|symbol| symbol.start);
        Ok(())
    }
}

/// The count has 32 bits, and padding behind it.
fn table_bytes(count: u64) -> u64 {
    (count & u64::from(u32::MAX)) * SYMBOL_BYTES
}

/// The field `kallsyms` of a `struct module`, whose offset depends on the configuration. It points to
/// `symtab`, `num_symtab`, `strtab` and `typetab`, which during the module's `init` also cover the
/// code of that. `core_kallsyms` follows it, and has its strings right behind its symbols.
fn find_kallsyms(module: &[u64]) -> Option<u64> {
    module
        .array_windows()
        .find_map(|&[kallsyms, symbols, count, names, types]| {
            let adjoin = names.checked_sub(symbols) == Some(table_bytes(count));
            (adjoin && symbols < names && names < types).then_some(kallsyms)
        })
}
