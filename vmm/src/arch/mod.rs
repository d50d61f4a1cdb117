//! RISC-V and our machine model: the memory map, paging, instructions and error records.

pub mod instruction;
pub mod layout;
pub mod paging;
pub mod ras;

/// In `sstatus`: the FP unit is on, and dirty.
pub const SSTATUS_FS: u64 = 3 << 13;

/// What the device tree says of the processor. All of it comes from KVM.
#[derive(Clone, Debug)]
pub struct Platform {
    pub harts: usize,
    /// ISA extensions in canonical order: `i`, `m`, ..., `zicsr`, ...
    pub isa: Vec<&'static str>,
    /// As the device tree has it: `riscv,sv48`.
    pub mmu_type: &'static str,
    /// The frequency of `time`, in hertz.
    pub timebase: u64,
    pub cbom_block: Option<u32>,
    pub cboz_block: Option<u32>,
    pub cbop_block: Option<u32>,
    /// The interrupt identities of each IMSIC with KVM's AIA, or `None` with our PLIC.
    pub imsic_ids: Option<u32>,
}
