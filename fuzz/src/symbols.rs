//! Symbol files, and every question that the tools ask of them.

use vmm::inspect::symbols::Symbols;
use vmm::inspect::unwind::Context;

use crate::kernel::elf_header;
use crate::words;

pub fn run(input: &[u8]) -> bool {
    let Ok(mut symbols) = Symbols::parse(input.to_vec()) else {
        return false;
    };
    let starts: Vec<_> = symbols.iter().take(8).map(|symbol| symbol.start).collect();
    question(&symbols, &starts);
    let moved = Vec::from_iter(starts.iter().map(|start| start.wrapping_add(1 << 21)));
    symbols.relocate(&moved);
    question(&symbols, &moved);
    true
}

fn question(symbols: &Symbols, addresses: &[u64]) {
    assert!(
        symbols
            .iter()
            .all(|symbol| !symbol.name.contains(char::is_control))
    );
    for &address in addresses {
        assert!(
            symbols
                .at(address)
                .is_none_or(|symbol| symbol.range().contains(&address))
        );
        let _ = symbols.resolve(&symbols.place(address).to_string());
        let stack = [Context {
            pc: address,
            ra: addresses.first().copied(),
            returns: addresses.into(),
        }];
        for frame in symbols.frames(&stack) {
            assert!(!symbols.function(&frame).is_empty());
        }
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let map = "ffffffff80002000 T _stext\r\n\
               ffffffff80002000 t handle_exception\r\n\
               ffffffff80002400 T _ZN4core3fmt5write17h0123456789abcdefE\r\n\
               ffffffff80002500 T _RINvCs1_4demo4pairTRhB0_EEB2_\r\n\
               ffffffff01000000 t done\t[module]\r\n";
    let names = b"\0trap_entry\0_ZN1a1b17h0123456789abcdefE\0";
    let section =
        |kind: u64, offset, size, link| words(&[kind << 32, 0, 0, offset, size, link, 8, 24]);
    let function = |name: u64, start, size| words(&[name | 0x12 << 32 | 2 << 48, start, size]);
    let elf = [
        elf_header(0, 0, 3),
        section(2, 256, 48, 1),
        section(3, 304, names.len() as u64, 0),
        words(&[1 << 32, 6, 0x8020_0000, 0, 0x100, 0, 4, 0]),
        function(1, 0x8020_0000, 0),
        function(12, 0x8020_0040, 16),
        names.into(),
    ];
    vec![map.into(), elf.concat()]
}
