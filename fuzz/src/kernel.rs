//! Kernel files: ELF, Image and flat, plain or compressed, loaded twice as by a reboot.

use std::fs;
use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tempfile::NamedTempFile;
use vmm::arch::layout::{KERNEL_BASE, RAM_BASE};
use vmm::boot::{Boot, Kernel};

use crate::board::{Board, platform, ram};
use crate::words;

const RAM: usize = 5 << 20;
const WFI: u64 = 0x1050_0073;

pub fn run(input: &[u8]) -> bool {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let Ok(kernel) = Kernel::open(file.path()) else {
        return false;
    };
    let boot = Boot {
        kernel,
        initrd: None,
        cmdline: String::new(),
    };
    let memory = ram(RAM);
    let load = || Board::with(|board| boot.load(&memory, &platform(), &board.devices));
    let Ok(first) = load() else {
        return false;
    };
    assert!((RAM_BASE..first.fdt).contains(&first.entry));
    assert!(first.fdt + first.dtb.len() as u64 <= RAM_BASE + RAM as u64);
    assert_eq!(load().unwrap().entry, first.entry);
    true
}

/// The header of an executable for RV64, with its two tables one after the other behind it.
pub(crate) fn elf_header(entry: u64, segments: u64, sections: u64) -> Vec<u8> {
    let identity = [0x0001_0102_464c_457f, 0, 0x1_00f3_0002];
    let sizes = [0x38_0040_0000_0000, segments | 64 << 16 | sections << 32];
    words(&[&identity[..], &[entry, 64, 64 + 56 * segments], &sizes].concat())
}

fn elf(linked: u64, physical: u64) -> Vec<u8> {
    let segment = |at| words(&[1, 176, linked + at, physical + at, 8, 64, 8]);
    [
        elf_header(linked, 2, 0),
        segment(0),
        segment(64),
        words(&[WFI]),
    ]
    .concat()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let image = |first| words(&[first, 0, 4096, 0, 0, 0, 0, 0x40_0543_5352]);
    let mut efi = [
        image(0x5a4d),
        words(&[0x1_5064_0000_4550, 0, 0x70 << 32, 0x20b]),
    ]
    .concat();
    efi.resize(64 + 24 + 112 + 40, 0);
    let plain = elf(KERNEL_BASE, KERNEL_BASE);
    let mut gzip = GzEncoder::new(Vec::new(), Compression::best());
    gzip.write_all(&plain).unwrap();
    let zstd = compress_to_vec(&plain[..], CompressionLevel::Fastest);
    let zboot = [
        &b"MZ\0\0zimg"[..],
        &words(&[16 | (zstd.len() as u64) << 32]),
        &zstd,
    ]
    .concat();
    let vmlinux = elf(0xffff_ffff_8000_0000, 0);
    vec![
        words(&[WFI]),
        image(WFI),
        efi,
        plain,
        vmlinux,
        gzip.finish().unwrap(),
        zstd,
        zboot,
    ]
}
