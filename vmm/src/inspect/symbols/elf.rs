//! An ELF file's symbol table. Nothing else is read, as debug information can run to gigabytes.

use std::ops::Range;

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
        let Some(section) = loaded_range(sections, symbol).filter(|_| is_place) else {
            continue;
        };
        let max_size = section.end - symbol.st_value(Le);
        let symbol = convert(symbol, &names).map(|symbol| Symbol {
            max_size: (symbol.size == 0).then_some(max_size),
            ..symbol
        });
        name_bytes += symbol.as_ref().map_or(0, |symbol| symbol.name.len());
        found.extend(symbol);
        if found.len() > MAX_SYMBOLS || name_bytes > MAX_NAME_BYTES {
            return Err(Problem::TooMany);
        }
    }
    Ok(found)
}

/// The addresses of a symbol's section, if that is loaded and holds it. Any other symbol is a
/// number, an offset into debugging information or the end of something.
fn loaded_range(
    sections: &[elf::SectionHeader64<Le>],
    symbol: &elf::Sym64<Le>,
) -> Option<Range<u64>> {
    let index = Some(symbol.st_shndx(Le)).filter(|&index| index < elf::SHN_LORESERVE)?;
    let section = sections.get(usize::from(index))?;
    let range = section.sh_addr(Le)..section.sh_addr(Le).saturating_add(section.sh_size(Le));
    let is_loaded = section.sh_flags(Le) & u64::from(elf::SHF_ALLOC) != 0;
    (is_loaded && range.contains(&symbol.st_value(Le))).then_some(range)
}

pub fn convert(symbol: &elf::Sym64<Le>, names: &[u8]) -> Option<Symbol> {
    // The end bounds the search for the name's own end.
    let end = names.len().min(symbol.st_name(Le) as usize + 4 * MAX_NAME);
    let name = symbol.name(Le, StringTable::new(names, 0, end as u64));
    let name = String::from_utf8_lossy(name.unwrap_or(b"[bad name]"));
    Symbol::new(&name, symbol.st_value(Le), symbol.st_size(Le))
}

fn table<T: Pod>(bytes: &[u8]) -> Result<&[T], Problem> {
    object::pod::slice_from_all_bytes(bytes).map_err(|()| damaged())
}

fn damaged() -> Problem {
    boot::Problem::Damaged("bad symbol table".into()).into()
}
