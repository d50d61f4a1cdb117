//! linux-loader's part of a boot. It has these functions only when built for RISC-V, so unit tests
//! on other machines get plain copies.

use vm_memory::{GuestAddress, GuestMemoryMmap};

use super::{Error, Source};

/// Loads a Linux Image at `base` plus its `text_offset`.
#[cfg(target_arch = "riscv64")]
pub fn load_image(memory: &GuestMemoryMmap, base: u64, image: &Source) -> Result<(), Error> {
    use linux_loader::loader::{KernelLoader, pe::PE};
    let base = Some(GuestAddress(base));
    image.with_context(|| {
        let loaded = match image.file() {
            Some(mut file) => PE::load(memory, base, &mut file, None),
            None => PE::load(
                memory,
                base,
                &mut std::io::Cursor::new(image.read(0, image.len())?),
                None,
            ),
        };
        Ok(loaded.map(drop).map_err(std::io::Error::other)?)
    })
}

#[cfg(target_arch = "riscv64")]
pub fn write_fdt(memory: &GuestMemoryMmap, address: u64, dtb: Vec<u8>) -> Result<Vec<u8>, Error> {
    use linux_loader::configurator::{BootConfigurator, BootParams, fdt::FdtBootConfigurator};
    let params = BootParams {
        header: dtb,
        ..BootParams::new(&0_u8, GuestAddress(address))
    };
    let written = FdtBootConfigurator::write_bootparams(&params, memory);
    written.map_err(|error| vm_memory::GuestMemoryError::IOError(std::io::Error::other(error)))?;
    Ok(params.header)
}

#[cfg(not(target_arch = "riscv64"))]
pub fn load_image(memory: &GuestMemoryMmap, _: u64, image: &Source) -> Result<(), Error> {
    image.copy_to(memory, crate::arch::layout::KERNEL_BASE, 0, image.len())
}

#[cfg(not(target_arch = "riscv64"))]
pub fn write_fdt(memory: &GuestMemoryMmap, address: u64, dtb: Vec<u8>) -> Result<Vec<u8>, Error> {
    vm_memory::Bytes::write_slice(memory, &dtb, GuestAddress(address))?;
    Ok(dtb)
}
