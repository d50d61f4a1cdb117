//! Puts a kernel, its initrd and a device tree in guest memory.
//!
//! The kernel goes low and the other two as high as 32-bit addresses reach, which keeps them
//! out of a BSS even when, as in a flat file, nothing states its size.

mod fdt;
mod image;
mod loader;
mod source;
#[cfg(test)]
mod tests;
mod unpack;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use linux_loader::cmdline::Cmdline;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryMmap};

use self::image::Image;
use self::unpack::Packing;
use crate::arch::Platform;
use crate::arch::layout::{PAGE_SIZE, RAM_BASE, ras_base};
use crate::devices::Devices;
use crate::sys::index;

pub(crate) use self::image::elf_header;
pub(crate) use self::source::Source;

/// The ELF file of the guest that runs when no kernel is given. Only a build for RISC-V has it.
#[cfg(target_arch = "riscv64")]
pub static BUILT_IN_GUEST: &[u8] = include_bytes!(env!("HARTBREAK_GUEST"));
#[cfg(not(target_arch = "riscv64"))]
pub static BUILT_IN_GUEST: &[u8] = &[];

/// As long as an argument of a Linux process can be.
const MAX_CMDLINE: usize = 128 << 10;

/// Why a guest cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {name}: {problem}")]
    File {
        /// What the file is for, and its path.
        name: String,
        problem: Problem,
    },
    #[error(
        "the guest has too little memory: loading it takes {0} MiB, and running it more; raise --memory",
        .needed.div_ceil(1 << 20)
    )]
    TooLittleMemory { needed: u64 },
    #[error("cannot pass the command line: {0}")]
    Cmdline(#[from] linux_loader::cmdline::Error),
    #[error("cannot build the device tree: {0}")]
    DeviceTree(#[from] vm_fdt::Error),
    #[error("cannot write guest memory: {0}")]
    Memory(#[from] GuestMemoryError),
}

/// What is wrong with a kernel or an initrd.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("it is {0}; give a 64-bit RISC-V kernel as an ELF, Image or flat file")]
    Foreign(&'static str),
    #[error("it is compressed with {0}; decompress it first, or use gzip or zstd")]
    Compression(String),
    #[error("it is truncated or damaged ({0}); fetch or build it again")]
    Damaged(String),
    #[error("it is truncated: it has {actual} bytes of {expected}; fetch or build it again")]
    Truncated { expected: u64, actual: u64 },
    #[error("it yields more than {} MiB; pass it as a plain, uncompressed file", source::LIMIT >> 20)]
    TooLarge,
    #[error(
        "it loads at {0:#x}, but RAM starts at {RAM_BASE:#x}; link a kernel there or at 0x80200000"
    )]
    Address(u64),
}

pub struct Kernel {
    source: Source,
    /// Once RAM has been used, a BSS is no longer zero by itself.
    loaded_before: AtomicBool,
}

pub struct Initrd(Source);

/// All that a boot needs. It holds descriptors, so that a reboot opens no path.
pub struct Boot {
    pub kernel: Kernel,
    pub initrd: Option<Initrd>,
    pub cmdline: String,
}

/// How to start the boot hart.
#[derive(Debug)]
pub struct Loaded {
    /// Its first pc.
    pub entry: u64,
    /// The address of the device tree, for a1.
    pub fdt: u64,
    pub dtb: Vec<u8>,
}

/// Opens a file to read it, decompressed if it is compressed.
pub(crate) fn open_unpacked(role: &str, path: &Path) -> Result<Source, Error> {
    let source = Source::open(role, path)?;
    Ok(source
        .with_context(|| unpack::unpack(&source))?
        .unwrap_or(source))
}

impl Kernel {
    /// The file that it is loaded from, if there is one.
    pub fn file(&self) -> Option<&std::fs::File> {
        self.source.file()
    }

    /// Whether that file no longer holds the kernel that was loaded last.
    pub fn is_rewritten(&self) -> bool {
        self.source.is_rewritten()
    }

    /// Has even the first load clear the BSS.
    pub fn expect_used_memory(&self) {
        self.loaded_before.store(true, Ordering::Relaxed);
    }

    /// Opens a kernel, and checks it as far as that takes no decompression.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let source = Source::open("the kernel", path)?;
        source.with_context(|| match Packing::detect(&source)? {
            Some(_) => Ok(()),
            None => Image::parse(&source).map(drop),
        })?;
        Ok(Self {
            source,
            loaded_before: false.into(),
        })
    }

    /// Takes a kernel that is already in memory.
    pub fn built_in(bytes: &'static [u8]) -> Self {
        let source = Source::from_bytes("the built-in guest".into(), bytes.into());
        Self {
            source,
            loaded_before: false.into(),
        }
    }
}

impl Initrd {
    /// Opens an initrd, which reaches the guest as it is.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Source::open("the initrd", path).map(Self)
    }
}

impl Boot {
    /// Loads the guest, for the first boot or a later one. No hart may be running.
    pub fn load(
        &self,
        memory: &GuestMemoryMmap,
        platform: &Platform,
        devices: &Devices,
    ) -> Result<Loaded, Error> {
        self.kernel.source.refresh()?;
        if let Some(initrd) = &self.initrd {
            initrd.0.refresh()?;
        }
        // Unpacking at each boot is cheaper than holding tens of megabytes between boots.
        let packed = &self.kernel.source;
        let unpacked = packed.with_context(|| unpack::unpack(packed))?;
        let kernel = unpacked.as_ref().unwrap_or(packed);
        let image = kernel.with_context(|| Image::parse(kernel))?;

        let ram_end = memory.last_addr().0 + 1;
        let initrd_len = self.initrd.as_ref().map_or(0, |initrd| initrd.0.len());
        let initrd_room = initrd_len.next_multiple_of(PAGE_SIZE);
        let fdt_room = fdt::size_bound(platform, &self.cmdline).next_multiple_of(PAGE_SIZE);
        let least_end = image.reserved_end.saturating_add(initrd_room + fdt_room);
        let free_end = ras_base(ram_end);
        if least_end > free_end {
            return Err(Error::TooLittleMemory {
                needed: least_end - RAM_BASE + PAGE_SIZE,
            });
        }
        let top = if least_end <= 1 << 32 {
            free_end.min(1 << 32)
        } else {
            free_end
        };
        let initrd_start = top - initrd_room;
        let fdt = initrd_start - fdt_room;

        let dirty = self.kernel.loaded_before.swap(true, Ordering::Relaxed);
        if dirty {
            // A report that the last boot left unread would keep out the next.
            zero(memory, free_end, PAGE_SIZE)?;
        }
        if let Some(base) = image.linux_base {
            loader::load_image(memory, base, kernel)?;
        }
        for segment in &image.segments {
            kernel.copy_to(memory, segment.address, segment.offset, segment.file_size)?;
            if dirty {
                zero(memory, segment.address + segment.file_size, segment.zeroed)?;
            }
        }
        if let Some(initrd) = &self.initrd {
            initrd.0.copy_to(memory, initrd_start, 0, initrd_len)?;
        }
        let cmdline = Cmdline::try_from(self.cmdline.trim(), MAX_CMDLINE)?.as_cstring()?;
        let chosen = fdt::Chosen {
            cmdline: &cmdline,
            initrd: self
                .initrd
                .is_some()
                .then_some(initrd_start..initrd_start + initrd_len),
        };
        let dtb = fdt::build(
            platform,
            ram_end - RAM_BASE,
            &chosen,
            devices.virtio_slots(),
        )?;
        let dtb = loader::write_fdt(memory, fdt, dtb)?;
        Ok(Loaded {
            entry: image.entry,
            fdt,
            dtb,
        })
    }
}

fn zero(memory: &GuestMemoryMmap, start: u64, len: u64) -> Result<(), GuestMemoryError> {
    let page = [0; 4096];
    (0..len).step_by(page.len()).try_for_each(|done| {
        let count = index(len - done).min(page.len());
        memory.write_slice(&page[..count], GuestAddress(start + done))
    })
}
