//! Finding Linux's VMCOREINFO, the note that tells drgn and crash how the kernel is laid out.
//!
//! Linux keeps it ready for kdump at the start of a page, in the form of an ELF note.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::arch::paging::AddressSpace;
use crate::memory::pages::PAGE;

/// The note's header and name, and the page that its text may fill.
pub const MAX_NOTE: u64 = (TEXT_AT + PAGE) as u64;
const TEXT_AT: usize = 24;
/// What follows the two lengths: the type, the name and the first key.
const SIGNATURE: &[u8] = b"\0\0\0\0VMCOREINFO\0\0OSRELEASE=";
/// Where `struct new_utsname` has the release.
const RELEASE_AT: u64 = 2 * 65;

pub struct VmCoreInfo<'a> {
    kernel: AddressSpace<'a>,
    /// The best so far, and whether it describes the kernel that is running.
    best: Option<(String, bool)>,
}

impl<'a> VmCoreInfo<'a> {
    pub fn new(kernel: AddressSpace<'a>) -> Self {
        Self { kernel, best: None }
    }

    /// Looks through pages that start at the physical address `start`. An earlier boot may have
    /// left a note too, so one that checks out is preferred.
    pub fn search(&mut self, memory: &GuestMemoryMmap, start: u64, run: &[u8]) {
        for (address, page) in (start..).step_by(PAGE).zip(run.as_chunks::<PAGE>().0) {
            if !page[8..].starts_with(SIGNATURE) || matches!(self.best, Some((_, true))) {
                continue;
            }
            let length = u32::from_le_bytes(page.as_chunks().0[1]) as usize;
            let mut text = vec![0; length.min(PAGE)];
            let read = memory.read_slice(&mut text, GuestAddress(address + TEXT_AT as u64));
            if let (Ok(()), Ok(text)) = (read, String::from_utf8(text)) {
                let is_live = self.is_live(&text).unwrap_or(false);
                if is_live || self.best.is_none() {
                    self.best = Some((text, is_live));
                }
            }
        }
    }

    /// Whether the release that it names stands where it says.
    fn is_live(&self, text: &str) -> Option<bool> {
        let value = |key| text.lines().find_map(|line| line.strip_prefix(key));
        let release = value("OSRELEASE=")?;
        let namespace = u64::from_str_radix(value("SYMBOL(init_uts_ns)=")?, 16).ok()?;
        let name = value("OFFSET(uts_namespace.name)=").map_or(Ok(0), str::parse);
        let address = namespace.checked_add(name.ok()?)?.checked_add(RELEASE_AT)?;
        let mut found = vec![0; release.len()];
        self.kernel.read(address, &mut found).ok()?;
        Some(found == release.as_bytes())
    }

    pub fn text(self) -> Option<String> {
        self.best.map(|(text, _)| text)
    }
}
