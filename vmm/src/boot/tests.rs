use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tempfile::NamedTempFile;

use super::*;
use crate::arch::layout::KERNEL_BASE;
use crate::config::DeviceConfig;
use crate::devices::tests::Board;

const CODE: &[u8] = b"\x13\0\0\0\x73\0\x50\x10";

fn platform() -> Platform {
    Platform {
        harts: 1024,
        isa: vec!["i", "m", "zicsr"],
        mmu_type: "riscv,sv48",
        timebase: 10_000_000,
        cbom_block: Some(64),
        cboz_block: Some(64),
        cbop_block: Some(64),
        imsic_ids: None,
    }
}

fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn open(kernel: &[u8], initrd: &[u8]) -> Result<Boot, Error> {
    let (kernel, initrd) = (
        Kernel::open(file(kernel).path())?,
        Initrd::open(file(initrd).path())?,
    );
    Ok(Boot {
        kernel,
        initrd: Some(initrd),
        cmdline: "quiet".into(),
    })
}

fn load(kernel: &[u8], initrd: &[u8], ram: usize) -> Result<(Board, Loaded), Error> {
    let board = Board::new(DeviceConfig::default(), ram, true).unwrap();
    let loaded = open(kernel, initrd)?.load(&board.memory, &platform(), &board.devices)?;
    Ok((board, loaded))
}

fn refusal(kernel: &[u8]) -> String {
    load(kernel, b"", 16 << 20)
        .err()
        .expect("it was accepted")
        .to_string()
}

fn patched(mut bytes: Vec<u8>, at: usize, patch: &[u8]) -> Vec<u8> {
    bytes[at..at + patch.len()].copy_from_slice(patch);
    bytes
}

/// One segment: `CODE`, entered at its second word, and a page of BSS.
fn elf(virtual_address: u64, physical_address: u64) -> Vec<u8> {
    let header = [
        0x0001_0102_464c_457f,
        0,
        0x1_00f3_0002,
        virtual_address + 4,
        64,
        0,
        0x38_0040_0000_0000,
        1,
    ];
    let segment = [1, 120, virtual_address, physical_address, 8, 8 + 4096, 8];
    header
        .iter()
        .chain(&segment)
        .flat_map(|word| word.to_le_bytes())
        .chain(CODE.to_vec())
        .collect()
}

fn image(size: u64) -> Vec<u8> {
    let header = patched(patched(vec![0; 0x1000], 0, CODE), 16, &size.to_le_bytes());
    patched(header, 0x38, b"RSC\x05")
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    compress_to_vec(bytes, CompressionLevel::Fastest)
}

fn zboot(payload: &[u8]) -> Vec<u8> {
    let len = u32::try_from(payload.len()).unwrap().to_le_bytes();
    [
        b"MZ\0\0zimg\x40\0\0\0",
        &len[..],
        &[0; 48],
        payload,
        b"trailer",
    ]
    .concat()
}

#[test]
fn every_format_loads_plain_or_packed() {
    let vmlinux = elf(0xffff_ffff_8000_0000, 0);
    let kernels = [
        (CODE.to_vec(), KERNEL_BASE, 0),
        (image(1 << 20), KERNEL_BASE, 0),
        (elf(0x4000_0000, RAM_BASE), RAM_BASE, 4),
        (vmlinux, KERNEL_BASE, 4),
    ];
    for (plain, address, entry) in kernels {
        let (front, back) = plain.split_at(4);
        let in_frames = [
            [gzip(front), gzip(back)].concat(),
            [zstd(front), zstd(back), vec![0; 4]].concat(),
        ];
        let wrapped = [zboot(&gzip(&plain)), zboot(&zstd(&plain))];
        for kernel in [gzip(&plain), zstd(&plain), plain]
            .iter()
            .chain(&in_frames)
            .chain(&wrapped)
        {
            let (board, loaded) = load(kernel, b"", 16 << 20).unwrap();
            assert_eq!(
                (loaded.entry, &board.get(address, 8)[..]),
                (address + entry, CODE)
            );
            assert!(board.get(loaded.fdt, loaded.dtb.len()) == loaded.dtb);
        }
    }
}

#[test]
fn the_initrd_and_the_tree_stay_clear_of_the_bss_and_of_each_other() {
    let initrd = vec![0xab; 1 << 20];
    let (board, loaded) = load(&image(12 << 20), &initrd, 16 << 20).unwrap();
    assert!(loaded.fdt >= KERNEL_BASE + (12 << 20));
    assert!(board.get(RAM_BASE + (15 << 20) - PAGE_SIZE, 1 << 20) == initrd);
    let error = load(&image(13 << 20), &initrd, 16 << 20)
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("takes 18 MiB") && error.contains("--memory"),
        "{error}"
    );
    assert!(load(&image(1 << 20), &initrd, 6 << 30).unwrap().1.fdt < 1 << 32);
}

#[test]
fn a_reboot_needs_no_path_and_clears_the_bss() {
    let (board, boot) = (
        Board::bare(true),
        open(&elf(RAM_BASE, RAM_BASE), b"").unwrap(),
    );
    for _ in 0..2 {
        boot.load(&board.memory, &platform(), &board.devices)
            .unwrap();
        assert!(board.get(RAM_BASE, 8 + 4096) == [CODE, &[0; 4096]].concat());
        board.put(RAM_BASE, &[0xff; 8 + 4096]);
    }
}

#[test]
fn a_reboot_loads_files_as_they_now_are() {
    let (kernel, initrd) = (file(CODE), file(b""));
    let board = Board::new(DeviceConfig::default(), 16 << 20, true).unwrap();
    let boot = Boot {
        kernel: Kernel::open(kernel.path()).unwrap(),
        initrd: Some(Initrd::open(initrd.path()).unwrap()),
        cmdline: String::new(),
    };
    let linked = elf(RAM_BASE, RAM_BASE);
    for (bytes, entry, initrd_len) in [
        (linked.clone(), RAM_BASE + 4, 9000),
        (image(1 << 20), KERNEL_BASE, 20_000),
        (gzip(&linked), RAM_BASE + 4, 10),
    ] {
        let content = vec![bytes[0]; initrd_len];
        std::fs::write(kernel.path(), bytes).unwrap();
        std::fs::write(initrd.path(), &content).unwrap();
        let loaded = boot.load(&board.memory, &platform(), &board.devices);
        let Loaded { entry: at, dtb, .. } = loaded.unwrap();
        assert_eq!(at, entry);
        let room = (initrd_len as u64).next_multiple_of(PAGE_SIZE);
        let start = ras_base(RAM_BASE + (16 << 20)) - room;
        assert!(board.get(start, initrd_len) == content);
        let end = (start + initrd_len as u64).to_be_bytes();
        assert!(dtb.windows(8).any(|bytes| bytes == end));
    }
}

#[test]
fn unfit_kernels_are_refused_by_name() {
    let good = elf(RAM_BASE, RAM_BASE);
    let noise: Vec<u8> = (0..999u32)
        .flat_map(|n| n.wrapping_mul(0x9e37_79b9).to_le_bytes())
        .collect();
    for (kernel, cause) in [
        (vec![], "empty"),
        (b"<html>404 Not Found</html>\r\n".to_vec(), "text file"),
        (vec![0; 8192], "disk image"),
        (patched(vec![1; 0x300], 0x202, b"HdrS"), "x86"),
        (gzip(&patched(image(0), 0x38, b"ARM\x64")), "arm64"),
        (gzip(b"070701\0\0"), "--initrd"),
        (patched(good.clone(), 18, &[62, 0]), "another architecture"),
        (patched(good.clone(), 4, &[1]), "32-bit"),
        (patched(good.clone(), 64, &[3]), "user program"),
        (good[..40].to_vec(), "truncated"),
        (good[..124].to_vec(), "124 bytes of 128"),
        (elf(0x1_0000, 0x1_0000), "loads at 0x10000"),
        (elf(1 << 40, 1 << 40), "too little memory"),
        (image(u64::MAX), "too little memory"),
        (gzip(&noise)[..500].to_vec(), "truncated"),
        (zstd(&noise)[..500].to_vec(), "truncated"),
        (patched(zstd(&noise), 2000, b"oops"), "damaged"),
        (zboot(&gzip(&noise))[..500].to_vec(), "truncated"),
        (zboot(b"\xfd7zXZ\0\0\0"), "compressed with xz"),
    ] {
        let message = refusal(&kernel);
        assert!(message.contains(cause), "{message:?} lacks {cause:?}");
    }
}

#[test]
fn a_decompression_bomb_is_refused() {
    assert!(refusal(&gzip(&vec![0x13; 1 << 20]).repeat(5)).contains("more than 4 MiB"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_kernel_is_refused_or_starts_in_ram(
        damage in prop::collection::vec((4..120usize, prop_oneof![Just(0xff), any::<u8>()]), 1..12),
    ) {
        let kernel = damage.iter().fold(elf(RAM_BASE, RAM_BASE), |elf, &(at, byte)| patched(elf, at, &[byte]));
        match load(&kernel, b"", 16 << 20) {
            Ok((_, loaded)) => prop_assert!((RAM_BASE..loaded.fdt).contains(&loaded.entry)),
            Err(error) => prop_assert!(!matches!(error, Error::Memory(_)), "{error}"),
        }
    }
}
