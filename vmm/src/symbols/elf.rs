//! An ELF file's symbol table. Nothing else is read, as debug information can run to gigabytes.

use object::read::StringTable;
use object::read::elf::{SectionHeader, Sym};
use object::{LittleEndian as Le, Pod, elf};

use super::{MAX_NAME, MAX_SYMBOLS, Problem, Symbol};
use crate::boot::{self, Source};

/// Symbols can share one long name, so a small file could otherwise fill memory.
const MAX_NAME_BYTES: usize = 256 << 20;

pub fn read(source: &Source) -> Result<Vec<Symbol>, Problem> {
    let head = source.head()?;
    let header = boot::elf_header(source, &head)?;
    let len = usize::from(header.e_shnum.get(Le)) * size_of::<elf::SectionHeader64<Le>>();
    let sections = source.read(header.e_shoff.get(Le), len as u64)?;
    let sections: &[elf::SectionHeader64<Le>] = table(&sections)?;
    let Some(symbols) = sections
        .iter()
        .find(|section| section.sh_type(Le) == elf::SHT_SYMTAB)
    else {
        return Err(Problem::Empty);
    };
    let content = |section: &elf::SectionHeader64<Le>| {
        source.read(section.sh_offset(Le), section.sh_size(Le))
    };
    let names = content(
        sections
            .get(symbols.sh_link(Le) as usize)
            .ok_or_else(damaged)?,
    )?;
    let symbols = content(symbols)?;

    let (mut found, mut name_bytes) = (Vec::new(), 0);
    for symbol in table::<elf::Sym64<Le>>(&symbols)? {
        let is_place = matches!(
            symbol.st_type(),
            elf::STT_FUNC | elf::STT_OBJECT | elf::STT_NOTYPE
        );
        if !is_place || symbol.is_undefined(Le) || symbol.is_absolute(Le) {
            continue;
        }
        // The end bounds the search for the name's own end.
        let end = names.len().min(symbol.st_name(Le) as usize + 4 * MAX_NAME);
        let name = symbol.name(Le, StringTable::new(&names[..], 0, end as u64));
        let name = String::from_utf8_lossy(name.unwrap_or(b"[bad name]"));
        let symbol = Symbol::new(&name, symbol.st_value(Le), symbol.st_size(Le));
        name_bytes += symbol.as_ref().map_or(0, |symbol| symbol.name.len());
        found.extend(symbol);
        if found.len() > MAX_SYMBOLS || name_bytes > MAX_NAME_BYTES {
            return Err(Problem::TooMany);
        }
    }
    Ok(found)
}

fn table<T: Pod>(bytes: &[u8]) -> Result<&[T], Problem> {
    object::pod::slice_from_all_bytes(bytes).map_err(|()| damaged())
}

fn damaged() -> Problem {
    boot::Problem::Damaged("bad symbol table".into()).into()
}
