//! System.map and /proc/kallsyms: lines of `ADDRESS TYPE NAME`, and `[module]` after some.

use super::{MAX_SYMBOLS, Problem, Symbol};

/// Turns away what is not text, before the whole of it is read.
pub fn check_head(head: &[u8]) -> Result<(), Problem> {
    match head {
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Err(Problem::Utf16),
        _ if head.contains(&0) => Err(Problem::Binary),
        _ => Ok(()),
    }
}

pub fn read(bytes: &[u8]) -> Result<Vec<Symbol>, Problem> {
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}');
    let ending = if text.contains('\n') { '\n' } else { '\r' };
    let mut symbols = Vec::new();
    for (index, line) in text.split(ending).enumerate() {
        let (address, rest) = word(line);
        // `nm` gives an undefined symbol no address.
        if matches!(address, "" | "U" | "w" | "v") {
            continue;
        }
        let (kind, rest) = word(rest);
        let address = u64::from_str_radix(address.trim_start_matches("0x"), 16);
        let (Ok(address), 1, 1..) = (address, kind.len(), rest.len()) else {
            return Err(Problem::Line(index + 1));
        };
        if rest.starts_with("The real System.map is in") {
            return Err(Problem::DebianStub);
        }
        // Absolute, common and debugging symbols are numbers, not places. Modules and BPF programs
        // lie wherever there was room when they were loaded, so no file can vouch for them.
        let is_place = !"aAcCnN-?".contains(kind);
        if is_place && !word(rest).1.starts_with('[') {
            symbols.extend(Symbol::new(rest, address, 0));
        }
        if symbols.len() > MAX_SYMBOLS {
            return Err(Problem::TooMany);
        }
    }
    if !symbols.is_empty() && symbols.iter().all(|symbol| symbol.start == 0) {
        return Err(Problem::Hidden);
    }
    Ok(symbols)
}

/// The first word, and the rest.
fn word(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_start())
}
