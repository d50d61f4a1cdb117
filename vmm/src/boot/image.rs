//! Reads from a kernel's headers what goes where: ELF, Linux's Image, or a flat file.

use object::read::elf::{FileHeader, ProgramHeader};
use object::read::pe::ImageNtHeaders;
use object::{LittleEndian as Le, elf, pe};

use super::Problem;
use super::source::Source;
use crate::arch::layout::{KERNEL_BASE, RAM_BASE};

/// Linux maps itself with pages of this size, and reserves the whole of the last one.
const MEGAPAGE: u64 = 2 << 20;

/// Things that get passed as a kernel by mistake: an offset, the magic there, and a name.
const FOREIGN: [(usize, &[u8], &str); 11] = [
    (0x202, b"HdrS", "an x86 kernel"),
    (0x38, b"ARM\x64", "an arm64 kernel"),
    (
        0,
        b"MZ",
        "an EFI or Windows program with no RISC-V Image header",
    ),
    (0, b"\x27\x05\x19\x56", "a U-Boot uImage"),
    (0, b"\xd0\x0d\xfe\xed", "a device tree or a FIT image"),
    (0, b"07070", "a cpio archive, which belongs after --initrd"),
    (0, b"QFI\xfb", "a qcow2 disk image"),
    (0, b"!<arch>\n", "an archive or a Debian package"),
    (0x101, b"ustar", "a tar archive"),
    (0, b"PK\x03\x04", "a zip archive"),
    // The ISA makes this an illegal instruction for ever.
    (
        0,
        b"\0\0",
        "not code (it starts with zeros, as a disk image does)",
    ),
];

/// A part of the file, and its place in RAM.
pub struct Segment {
    pub address: u64,
    pub offset: u64,
    pub file_size: u64,
    /// The bytes after it that the kernel expects to find zero.
    pub zeroed: u64,
}

pub struct Image {
    pub segments: Vec<Segment>,
    pub entry: u64,
    /// For an Image that linux-loader is to load: the address from which its `text_offset` counts.
    pub linux_base: Option<u64>,
    /// The end of all that the kernel occupies and reserves, BSS included.
    pub reserved_end: u64,
}

impl Image {
    pub fn parse(source: &Source) -> Result<Self, Problem> {
        let head = source.head()?;
        let has = |at: usize, magic: &[u8]| head.get(at..at + magic.len()) == Some(magic);
        if has(0, &elf::ELFMAG) {
            Self::elf(source, &head)
        } else if has(0x38, b"RSC\x05") {
            Self::linux(source, &head)
        } else if let Some((.., name)) = FOREIGN.iter().find(|(at, magic, _)| has(*at, magic)) {
            Err(Problem::Foreign(name))
        } else if head.is_empty() {
            Err(Problem::Foreign("empty"))
        } else if is_text(&head) {
            Err(Problem::Foreign("a text file"))
        } else {
            Ok(Self::whole(source, KERNEL_BASE + source.len()))
        }
    }

    fn whole(source: &Source, end: u64) -> Self {
        let all = Segment {
            address: KERNEL_BASE,
            offset: 0,
            file_size: source.len(),
            zeroed: 0,
        };
        Self {
            segments: vec![all],
            entry: KERNEL_BASE,
            linux_base: None,
            reserved_end: end,
        }
    }

    /// Linux's Documentation/arch/riscv/boot-image-header.rst. Any megapage will do for an
    /// Image, so each goes to the same one. linux-loader ignores `image_size`.
    fn linux(source: &Source, head: &[u8]) -> Result<Self, Problem> {
        // The header gives the size in memory only. The EFI stub's sections give the file's.
        if let Ok(dos) = pe::ImageDosHeader::parse(head) {
            let mut offset = dos.nt_headers_offset().into();
            source.require(offset, size_of::<pe::ImageNtHeaders64>() as u64)?;
            let (headers, _) = pe::ImageNtHeaders64::parse(head, &mut offset)
                .map_err(|_| Problem::Foreign("a 32-bit or damaged Image"))?;
            let sections = headers.sections(head, offset).map_err(damaged)?;
            source.require(0, sections.max_section_file_offset())?;
        }
        let [text_offset, image_size] = [1, 2].map(|at| u64::from_le_bytes(head.as_chunks().0[at]));
        let mut image = Self::whole(
            source,
            megapage_end(KERNEL_BASE.saturating_add(image_size.max(source.len()))),
        );
        // With any other offset or a short header, it is no more than a flat file.
        let is_usual = text_offset.is_multiple_of(MEGAPAGE) && head.len() >= 64;
        image.linux_base = KERNEL_BASE.checked_sub(text_offset).filter(|_| is_usual);
        image.segments.retain(|_| image.linux_base.is_none());
        Ok(image)
    }

    fn elf(source: &Source, head: &[u8]) -> Result<Self, Problem> {
        let header = elf_header(source, head)?;
        let table_len = usize::from(header.e_phnum(Le)) * size_of::<elf::ProgramHeader64<Le>>();
        let table = source.read(header.e_phoff(Le), table_len as u64)?;
        let table: &[elf::ProgramHeader64<Le>] = object::pod::slice_from_all_bytes(&table)
            .map_err(|()| damaged("bad program headers"))?;
        if table.iter().any(|entry| entry.p_type(Le) == elf::PT_INTERP) {
            return Err(Problem::Foreign("a user program"));
        }
        let loads = table
            .iter()
            .filter(|e| e.p_type(Le) == elf::PT_LOAD && e.p_memsz(Le) > 0);
        let lowest = loads.clone().map(|entry| entry.p_paddr(Le)).min();
        let lowest = lowest.ok_or(Problem::Foreign("an ELF file with nothing to load"))?;

        // vmlinux is linked in the upper half, and its physical addresses are offsets from
        // wherever it is put. So are those of a position-independent kernel.
        let start = header.e_entry(Le);
        let in_ram = (RAM_BASE..1 << 63).contains(&lowest);
        let movable = !in_ram && (start >= 1 << 63 || header.e_type(Le) == elf::ET_DYN);
        if !in_ram && !movable {
            return Err(Problem::Address(lowest));
        }
        let base = if movable { KERNEL_BASE } else { lowest };

        let (mut segments, mut entry, mut end) = (Vec::new(), None, 0);
        for load in loads {
            let (offset, file_size) = load.file_range(Le);
            source.require(offset, file_size)?;
            let size = load.p_memsz(Le);
            let zeroed = size
                .checked_sub(file_size)
                .ok_or_else(|| damaged("bad segment size"))?;
            let address = base.saturating_add(load.p_paddr(Le) - lowest);
            // Linker scripts give the entry as a virtual address or as a physical one.
            let within = |base: u64| start.checked_sub(base).filter(|&offset| offset < size);
            if let Some(offset) = within(load.p_vaddr(Le)).or(within(load.p_paddr(Le))) {
                entry = Some(address.saturating_add(offset));
            }
            end = end.max(address.saturating_add(size));
            segments.push(Segment {
                address,
                offset,
                file_size,
                zeroed,
            });
        }
        // Overlaps would let a small file ask for any amount of copying.
        segments.sort_by_key(|segment| segment.address);
        if segments
            .windows(2)
            .any(|s| s[1].address - s[0].address < s[0].file_size + s[0].zeroed)
        {
            return Err(damaged("its segments overlap"));
        }
        let entry = entry.ok_or_else(|| damaged("its entry point is in no segment"))?;
        Ok(Self {
            segments,
            entry,
            linux_base: None,
            reserved_end: if movable { megapage_end(end) } else { end },
        })
    }
}

/// The header of an ELF file for 64-bit RISC-V.
pub fn elf_header<'a>(
    source: &Source,
    head: &'a [u8],
) -> Result<&'a elf::FileHeader64<Le>, Problem> {
    source.require(0, size_of::<elf::FileHeader64<Le>>() as u64)?;
    let header = elf::FileHeader64::<Le>::parse(head)
        .map_err(|_| Problem::Foreign("a 32-bit or damaged ELF file"))?;
    if !header.is_little_endian() || header.e_machine(Le) != elf::EM_RISCV {
        return Err(Problem::Foreign("an ELF file for another architecture"));
    }
    Ok(header)
}

fn damaged(reason: impl ToString) -> Problem {
    Problem::Damaged(reason.to_string())
}

fn megapage_end(end: u64) -> u64 {
    end.checked_next_multiple_of(MEGAPAGE).unwrap_or(u64::MAX)
}

/// Code is full of control bytes; an error page saved by a failed download has none.
fn is_text(head: &[u8]) -> bool {
    let text = head.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    // The page may end in the middle of a character.
    text.len() + 3 >= head.len().max(4)
        && text.chars().all(|c| !c.is_control() || c.is_whitespace())
}
