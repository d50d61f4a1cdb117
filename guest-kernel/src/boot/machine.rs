//! What the device tree says.

use alloc::string::String;
use alloc::vec::Vec;
use core::ops::Range;

use fdt::Fdt;
use fdt::node::FdtNode;
use spin::Once;

use crate::mm::{PAGE, linker_symbol, paging};

pub struct Machine {
    /// The IDs of the harts that can run this kernel, in rising order.
    pub harts: Vec<usize>,
    /// Ticks per second.
    pub timebase: u64,
    /// Whether every hart lists the extension.
    pub sstc: bool,
    pub zabha: bool,
    pub zacas: bool,
    /// The size of RAM in bytes.
    pub memory: usize,
    /// The RAM that is the kernel's, its image included.
    pub ram: Vec<Range<usize>>,
    /// Where the platform reports memory errors, if it does.
    pub error_sources: Option<usize>,
    pub command_line: String,
}

static MACHINE: Once<Machine> = Once::new();

pub fn machine() -> &'static Machine {
    MACHINE.get().expect("the device tree is read first")
}

pub fn describe(tree: &Fdt, address: usize) {
    let root = tree.find_node("/").expect("a root node");
    let (mut ram, mut reserved) = (Vec::new(), Vec::<Range<usize>>::new());
    let (mut cpus, mut error_sources, mut command_line) = (None, None, "");
    for node in root.children() {
        match node.name {
            "cpus" => cpus = Some(node),
            "chosen" => command_line = text(node, "bootargs").unwrap_or_default(),
            "reserved-memory" => node.children().for_each(|at| {
                reserved.extend(ranges(at));
                if text(at, "compatible") == Some(vsbi::abi::ras::COMPATIBLE) {
                    error_sources = reserved.last().map(|at| at.start);
                }
            }),
            _ if text(node, "device_type") == Some("memory") => ram.extend(ranges(node)),
            _ => {}
        }
    }
    let memory = ram.iter().map(Range::len).sum();

    let listed = tree.memory_reservations();
    reserved.extend(listed.map(|at| span(at.address(), at.size())));
    reserved.push(address..address + tree.total_size());
    // Firmware lives below the kernel, whether or not it says so.
    reserved.push(0..linker_symbol!(__image_start));
    reserved.push(paging::ADDRESS_LIMIT..usize::MAX - PAGE);
    for hole in reserved {
        let hole = hole.start / PAGE * PAGE..hole.end.next_multiple_of(PAGE);
        let sides = |at: &Range<_>| {
            [
                at.start..hole.start.min(at.end),
                hole.end.max(at.start)..at.end,
            ]
        };
        ram = ram.iter().flat_map(sides).collect();
        ram.retain(|range| !range.is_empty());
    }

    let cpus = cpus.expect("a /cpus node");
    let (mut harts, [mut sstc, mut zabha, mut zacas]) = (Vec::new(), [true; 3]);
    for cpu in cpus.children().filter(|&node| is_usable_hart(node)) {
        let id = number(cpu, "reg").expect("a hart ID");
        harts.insert(harts.partition_point(|&other| other < id), id);
        sstc &= has_extension(cpu, "sstc");
        zabha &= has_extension(cpu, "zabha");
        zacas &= has_extension(cpu, "zacas");
    }
    MACHINE.call_once(|| Machine {
        harts,
        timebase: number(cpus, "timebase-frequency").expect("a timebase") as u64,
        sstc,
        zabha,
        zacas,
        memory,
        ram,
        error_sources,
        command_line: command_line.into(),
    });
}

fn is_usable_hart(node: FdtNode) -> bool {
    text(node, "device_type") == Some("cpu")
        && matches!(text(node, "status"), None | Some("okay"))
        && text(node, "mmu-type") != Some("riscv,none")
}

fn has_extension(cpu: FdtNode, name: &str) -> bool {
    let list = text(cpu, "riscv,isa-extensions").or(text(cpu, "riscv,isa"));
    list.is_some_and(|list| list.split(['\0', '_']).any(|found| found == name))
}

fn text<'a>(node: FdtNode<'_, 'a>, property: &str) -> Option<&'a str> {
    node.property(property)?.as_str()
}

fn number(node: FdtNode, property: &str) -> Option<usize> {
    node.property(property)?.as_usize()
}

fn span(start: *const u8, size: usize) -> Range<usize> {
    start as usize..start as usize + size
}

fn ranges<'a>(node: FdtNode<'_, 'a>) -> impl Iterator<Item = Range<usize>> + use<'a> {
    let regions: Vec<_> = node.reg().into_iter().flatten().collect();
    let regions = regions.into_iter();
    regions.map(|at| span(at.starting_address, at.size.unwrap_or(0)))
}
