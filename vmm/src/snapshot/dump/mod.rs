//! A guest as an ELF core file, for gdb, drgn and crash.
//!
//! ```text
//! ELF header | program headers | notes | RAM, with holes for its zeros
//! ```
//!
//! RAM is in the file once. One segment shows it at its physical address, and further ones show parts
//! of it where the kernel has mapped them, so that a debugger need not know RISC-V's page tables.

mod linux;
mod mappings;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use object::{LittleEndian as Le, U16, U32, U64, bytes_of, elf};

use self::linux::VmCoreInfo;
use self::mappings::Mapping;
use crate::arch::layout::{PAGE_SIZE, RAM_BASE};
use crate::arch::paging::AddressSpace;
use crate::memory::pages::Pages;
use crate::sys::index;
use crate::sys::progress::Progress;

const FILE_HEADER: u16 = 64;
const PROGRAM_HEADER: u16 = 56;

/// Offsets in Linux's `struct elf_prstatus` for RV64, and its size.
const PRSTATUS_PID: usize = 32;
const PRSTATUS_REGISTERS: usize = 112;
const PRSTATUS_SIZE: usize = 376;

/// The type of our own note, which holds what `NT_PRSTATUS` has no place for.
const NT_HARTBREAK_HART: u32 = 0x4842_0001;
const NT_GDB_TDESC: u32 = 0xff00_0000;

#[derive(Clone, Debug, Default)]
pub struct Registers {
    /// The pc, then `x1` to `x31`.
    pub general: [u64; 32],
    /// `f0` to `f31`, then `fcsr`.
    pub float: Option<[u64; 33]>,
    pub stopped: bool,
    /// 1 for supervisor, 0 for user.
    pub mode: u64,
    /// `sstatus`, `sie`, `stvec`, `sscratch`, `sepc`, `scause`, `stval` and `sip`.
    pub csrs: [u64; 8],
    pub satp: u64,
}

/// Writes a paused VM to an empty file, and returns how many bytes of RAM that took.
pub fn write(file: &File, harts: &[Registers], ram: &Pages, progress: Progress) -> io::Result<u64> {
    // All harts see the same kernel. A stopped one's tables may have been freed.
    let paging = harts.iter().filter(|hart| hart.satp >> 60 != 0);
    let satp = (paging.min_by_key(|hart| hart.stopped)).map_or(0, |hart| hart.satp);
    let mut segments = mappings::of_kernel(&ram.memory, satp);
    segments.push(Mapping {
        address: RAM_BASE,
        physical: RAM_BASE,
        bytes: ram.bytes(),
    });

    let mut notes: Vec<u8> = (1..).zip(harts).flat_map(hart_notes).collect();
    if harts.iter().any(|hart| hart.float.is_some()) {
        notes.extend(note("GDB", NT_GDB_TDESC, target_description().as_bytes()));
    }
    let count = u16::try_from(1 + segments.len()).map_err(io::Error::other)?;
    let notes_at = u64::from(FILE_HEADER) + u64::from(PROGRAM_HEADER) * u64::from(count);
    let ram_at = (notes_at + notes.len() as u64 + linux::MAX_NOTE).next_multiple_of(PAGE_SIZE);

    let (mut info, mut stored) = (VmCoreInfo::new(AddressSpace::new(&ram.memory, satp)), 0);
    file.set_len(ram_at + ram.bytes())?;
    ram.for_each_run(progress, |offset, run| {
        info.search(&ram.memory, RAM_BASE + offset, run);
        stored += run.len() as u64;
        file.write_all_at(run, ram_at + offset)
    })?;
    if let Some(text) = info.text() {
        notes.extend(note("VMCOREINFO", 0, text.as_bytes()));
    }

    let mut head = bytes_of(&file_header(count)).to_vec();
    let (address, physical, bytes) = (0, 0, notes.len() as u64);
    let unmapped = Mapping {
        address,
        physical,
        bytes,
    };
    head.extend(bytes_of(&segment(elf::PT_NOTE, notes_at, unmapped)));
    for mapping in segments {
        let offset = ram_at + (mapping.physical - RAM_BASE);
        head.extend(bytes_of(&segment(elf::PT_LOAD, offset, mapping)));
    }
    debug_assert_eq!(head.len(), index(notes_at));
    file.write_all_at(&[head, notes].concat(), 0)
        .map(|()| stored)
}

fn file_header(segments: u16) -> elf::FileHeader64<Le> {
    elf::FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            // gdb reads registers only for an OS ABI that it knows, and takes GNU's for Linux.
            os_abi: elf::ELFOSABI_GNU,
            abi_version: 0,
            padding: [0; _],
        },
        e_type: U16::new(Le, elf::ET_CORE),
        e_machine: U16::new(Le, elf::EM_RISCV),
        e_version: U32::new(Le, elf::EV_CURRENT.into()),
        e_entry: U64::default(),
        e_phoff: U64::new(Le, FILE_HEADER.into()),
        e_shoff: U64::default(),
        // crash takes bit 0, `EF_RISCV_RVC`, for makedumpfile's mark of an incomplete dump.
        e_flags: U32::new(Le, elf::EF_RISCV_FLOAT_ABI_DOUBLE),
        e_ehsize: U16::new(Le, FILE_HEADER),
        e_phentsize: U16::new(Le, PROGRAM_HEADER),
        e_phnum: U16::new(Le, segments),
        e_shentsize: U16::default(),
        e_shnum: U16::default(),
        e_shstrndx: U16::default(),
    }
}

fn segment(kind: u32, offset: u64, mapping: Mapping) -> elf::ProgramHeader64<Le> {
    let (flags, align) = match kind {
        // With an alignment, crash takes the file for a netdump, whose registers it does not read.
        elf::PT_LOAD => (elf::PF_R | elf::PF_W | elf::PF_X, 0),
        _ => (0, 4),
    };
    elf::ProgramHeader64 {
        p_type: U32::new(Le, kind),
        p_flags: U32::new(Le, flags),
        p_offset: U64::new(Le, offset),
        p_vaddr: U64::new(Le, mapping.address),
        p_paddr: U64::new(Le, mapping.physical),
        p_filesz: U64::new(Le, mapping.bytes),
        p_memsz: U64::new(Le, mapping.bytes),
        p_align: U64::new(Le, align),
    }
}

/// Debuggers take each `NT_PRSTATUS` for a thread, and the notes after it for that thread's. As
/// in QEMU's dumps, hart 0 has the process ID 1.
fn hart_notes((pid, hart): (u32, &Registers)) -> Vec<u8> {
    let mut status = [0; PRSTATUS_SIZE];
    status[PRSTATUS_PID..][..4].copy_from_slice(&pid.to_le_bytes());
    status[PRSTATUS_REGISTERS..][..32 * 8].copy_from_slice(&words(&hart.general));
    let float = (hart.float).map(|float| note("CORE", elf::NT_FPREGSET, &words(&float)));
    let rest = [
        &[hart.stopped.into(), hart.mode],
        &hart.csrs[..],
        &[hart.satp],
    ]
    .concat();
    [
        note("CORE", elf::NT_PRSTATUS, &status),
        float.unwrap_or_default(),
        note("HARTBREAK", NT_HARTBREAK_HART, &words(&rest)),
    ]
    .concat()
}

/// The registers in those notes. Without this, gdb goes by the kernel's ABI. Linux's is soft-float,
/// so gdb would expect no FP registers, and warn of the size of `.reg2`, its name for `NT_FPREGSET`.
fn target_description() -> String {
    let bank = |prefix, kind| {
        let register =
            |index| format!(r#"<reg name="{prefix}{index}" bitsize="64" type="{kind}"/>"#);
        String::from_iter((0..32).map(register))
    };
    let (general, float) = (bank("x", "int"), bank("f", "ieee_double"));
    format!(
        r#"<target><architecture>riscv:rv64</architecture>
<feature name="org.gnu.gdb.riscv.cpu">{general}<reg name="pc" bitsize="64"/></feature>
<feature name="org.gnu.gdb.riscv.fpu">{float}<reg name="fcsr" bitsize="32"/></feature>
</target>"#
    )
}

fn note(name: &str, kind: u32, data: &[u8]) -> Vec<u8> {
    let size = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX);
    let header = [size(name.len() + 1), size(data.len()), kind];
    let mut note = header.map(u32::to_le_bytes).concat();
    for part in [&[name.as_bytes(), b"\0"].concat(), data] {
        note.extend(part);
        note.resize(note.len().next_multiple_of(4), 0);
    }
    note
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
