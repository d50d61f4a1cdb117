use std::io::Read;

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, ProgramHeader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::*;

const RAM: usize = 4 << 20;
const KERNEL: u64 = 0xffff_ffff_8000_0000;
const SATP: u64 = (8 << 60) | (RAM_BASE >> 12);
const TABLE: u64 = 0b1;
const LEAF: u64 = 0b111;

struct Guest(Pages);

impl Guest {
    /// With Sv39 tables in its first three pages, of which the last is for the pages at [`KERNEL`].
    fn new() -> Self {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), RAM)]).unwrap();
        let guest = Self(Pages {
            memory,
            backing: None,
        });
        guest.map(0, 510, 1, TABLE);
        guest.map(1, 0, 2, TABLE);
        guest
    }

    fn put(&self, offset: u64, bytes: &[u8]) {
        let address = GuestAddress(RAM_BASE + offset);
        self.0.memory.write_slice(bytes, address).unwrap();
    }

    /// Tables and targets are pages of RAM, by number.
    fn map(&self, table: u64, index: u64, target: u64, flags: u64) {
        let entry = ((RAM_BASE >> 12) + target) << 10 | flags;
        self.put(table * PAGE_SIZE + index * 8, &entry.to_le_bytes());
    }

    fn dump(&self, harts: &[Registers]) -> Core {
        let (mut file, mut bytes) = (tempfile::tempfile().unwrap(), Vec::new());
        write(&file, harts, &self.0, &mut |_, _| Ok(())).unwrap();
        file.read_to_end(&mut bytes).unwrap();
        Core(bytes)
    }
}

struct Core(Vec<u8>);

impl Core {
    fn segments(&self) -> &[elf::ProgramHeader64<LE>] {
        let header = FileHeader64::parse(&*self.0).unwrap();
        header.program_headers(LE, &*self.0).unwrap()
    }

    fn read(&self, address: u64, size: u64) -> Option<&[u8]> {
        let mut segments = self.segments()[1..].iter();
        segments.find_map(|segment| segment.data_range(LE, &*self.0, address, size).unwrap())
    }

    fn notes(&self, name: &str) -> Vec<&[u8]> {
        let notes = self.segments()[0].notes(LE, &*self.0).unwrap().unwrap();
        let named = notes
            .map(Result::unwrap)
            .filter(|note| note.name() == name.as_bytes());
        named.map(|note| note.desc()).collect()
    }
}

fn hart(satp: u64) -> Registers {
    Registers {
        general: std::array::from_fn(|index| 100 + index as u64),
        satp,
        ..Registers::default()
    }
}

#[test]
fn memory_is_there_by_physical_and_by_the_kernels_virtual_addresses() {
    let guest = Guest::new();
    guest.put(0x10_fffe, b"across");
    guest.map(2, 0, 0x10f, LEAF);
    guest.map(2, 1, 0x110, LEAF);
    guest.map(2, 2, 0x10f, LEAF | 1 << 4);
    guest.map(2, 3, 1 << 20, LEAF);
    // A gigapage, which reaches far beyond RAM.
    guest.map(0, 256, 0, LEAF);
    let core = guest.dump(&[hart(0), hart(SATP)]);

    for address in [RAM_BASE + 0x10_fffe, KERNEL + 0xffe, 0xffff_ffc0_0010_fffe] {
        assert_eq!(core.read(address, 6).unwrap(), b"across");
    }
    assert_eq!(core.segments().len(), 4);
    assert_eq!(core.read(0xffff_ffc0_0000_0000 + RAM as u64, 1), None);
    let statuses = core.notes("CORE");
    assert_eq!((statuses.len(), statuses[1].len()), (2, 376));
    assert_eq!(
        (statuses[1][32], statuses[1][112], statuses[1][360]),
        (2, 100, 131)
    );
}

#[test]
fn crash_can_take_it_for_a_complete_kdump_file() {
    let core = Guest::new().dump(&[hart(SATP)]);
    let header = FileHeader64::<LE>::parse(&*core.0).unwrap();
    assert_eq!(
        (header.e_flags(LE) & 1, core.segments()[1].p_align(LE)),
        (0, 0)
    );
}

#[test]
fn tables_that_loop_or_never_end_only_cut_the_list_short() {
    for leaves in [0, LEAF] {
        let guest = Guest::new();
        for (table, index) in (0..5).flat_map(|table| (0..512).map(move |index| (table, index))) {
            let (target, flags) = if table < 4 {
                (table + 1, TABLE)
            } else {
                (0, leaves)
            };
            guest.map(table, index, target, flags);
        }
        let core = guest.dump(&[hart((10 << 60) | (RAM_BASE >> 12))]);
        assert_eq!(core.segments().len(), if leaves == 0 { 2 } else { 65_002 });
        assert!(core.read(RAM_BASE, RAM as u64).is_some());
    }
}

#[test]
fn the_running_kernels_vmcoreinfo_is_preferred_to_an_earlier_boots() {
    let guest = Guest::new();
    let text = |release| format!("OSRELEASE={release}\nSYMBOL(init_uts_ns)={KERNEL:x}\n");
    let found = || guest.dump(&[hart(SATP)]).notes("VMCOREINFO").concat();
    assert_eq!(found(), b"");
    guest.map(2, 0, 9, LEAF);
    guest.put(9 * PAGE_SIZE + 130, b"6.12\0");
    for (page, release, best) in [
        (20, "5.4", "5.4"),
        (30, "6.12", "6.12"),
        (40, "7.0", "6.12"),
    ] {
        guest.put(
            page * PAGE_SIZE,
            &note("VMCOREINFO", 0, text(release).as_bytes()),
        );
        assert_eq!(found(), text(best).as_bytes());
    }
}
