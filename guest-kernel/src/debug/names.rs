//! Function names.
//!
//! `vmm/build/guest.rs` writes them into the `.names` section after the link. Each record is a 32-bit
//! address, a 32-bit size, the name's length in one byte, and the name. A size of zero ends them.

use core::fmt;

use crate::mm::linker_symbol;

/// The name of the function around `address`, and how far into it that is.
pub fn function_at(address: usize) -> Option<(&'static str, usize)> {
    let section = linker_symbol!(__names_start)..linker_symbol!(__names_end);
    // SAFETY: the section is part of the image, and nothing writes to it.
    let mut rest =
        unsafe { core::slice::from_raw_parts(section.start as *const u8, section.len()) };
    loop {
        let (start, tail) = rest.split_first_chunk()?;
        let (size, tail) = tail.split_first_chunk()?;
        let (&length, tail) = tail.split_first()?;
        let (name, tail) = tail.split_at_checked(length.into())?;
        let offset = address.wrapping_sub(u32::from_le_bytes(*start) as usize);
        match u32::from_le_bytes(*size) as usize {
            0 => return None,
            size if offset < size => return Some((str::from_utf8(name).ok()?, offset)),
            _ => rest = tail,
        }
    }
}

/// An address that displays with its function.
pub struct Symbol(pub usize);

impl fmt::Display for Symbol {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:#010x}", self.0)?;
        match function_at(self.0) {
            Some((name, offset)) => write!(f, " {name}+{offset:#x}"),
            None => Ok(()),
        }
    }
}
