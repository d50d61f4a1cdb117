//! Register IDs for `KVM_GET_ONE_REG` and `KVM_SET_ONE_REG`.

use std::mem::offset_of;

use kvm_bindings::*;

/// Names one of a vCPU's registers. Those made here are all 64 bits wide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegId(pub u64);

/// The register that stands for a field of one of KVM's structures.
macro_rules! field {
    ($group:expr, $structure:ty, $field:ident) => {
        RegId::new($group, (offset_of!($structure, $field) / 8) as u64)
    };
}

const AIA_CSR: u32 = KVM_REG_RISCV_CSR | KVM_REG_RISCV_CSR_AIA;
const STATEEN_CSR: u32 = KVM_REG_RISCV_CSR | KVM_REG_RISCV_CSR_SMSTATEEN;
const STA: u32 = KVM_REG_RISCV_SBI_STATE | KVM_REG_RISCV_SBI_STA;

impl RegId {
    pub const PC: Self = Self::core(0);
    pub const A0: Self = Self::core(10);
    pub const A1: Self = Self::core(11);
    pub const A6: Self = Self::core(16);
    pub const A7: Self = Self::core(17);
    pub const MODE: Self = field!(KVM_REG_RISCV_CORE, kvm_riscv_core, mode);

    pub const SSTATUS: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, sstatus);
    pub const SEPC: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, sepc);
    pub const STVEC: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, stvec);
    pub const SCAUSE: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, scause);
    pub const STVAL: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, stval);
    pub const SATP: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, satp);
    pub const SIE: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, sie);
    pub const SSCRATCH: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, sscratch);
    pub const SIP: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, sip);
    pub const SCOUNTEREN: Self = field!(KVM_REG_RISCV_CSR, kvm_riscv_csr, scounteren);
    pub const IPRIO1H: Self = field!(AIA_CSR, kvm_riscv_aia_csr, iprio1h);
    pub const SSTATEEN0: Self = field!(STATEEN_CSR, kvm_riscv_smstateen_csr, sstateen0);
    pub const STEAL_TIME_PAGE: Self = field!(STA, kvm_riscv_sbi_sta, shmem_lo);

    pub const TIMEBASE: Self = field!(KVM_REG_RISCV_TIMER, kvm_riscv_timer, frequency);
    /// The guest's `time`, which all harts share.
    pub const TIME: Self = field!(KVM_REG_RISCV_TIMER, kvm_riscv_timer, time);
    pub const TIMER_COMPARE: Self = field!(KVM_REG_RISCV_TIMER, kvm_riscv_timer, compare);

    pub const MACHINE_IDS: [Self; 3] = [
        field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, mvendorid),
        field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, marchid),
        field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, mimpid),
    ];
    pub const SATP_MODE: Self = field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, satp_mode);
    pub const CBOM_BLOCK: Self = field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, zicbom_block_size);
    pub const CBOZ_BLOCK: Self = field!(KVM_REG_RISCV_CONFIG, kvm_riscv_config, zicboz_block_size);
    /// Follows `satp_mode` since Linux 6.18, which kvm-bindings predates.
    pub const CBOP_BLOCK: Self = Self(Self::SATP_MODE.0 + 1);

    /// It follows `f31`, and is the one register here that has 32 bits.
    pub const FCSR: Self = Self(Self::float(32).0 & !KVM_REG_SIZE_MASK | KVM_REG_SIZE_U32);

    const fn new(group: u32, index: u64) -> Self {
        Self(KVM_REG_RISCV.cast_unsigned() | KVM_REG_SIZE_U64 | group as u64 | index)
    }

    /// Whether KVM moves it to a CSR of the CPU that runs the guest. RV64 has no `iprio1h`.
    pub fn is_hardware_csr(self) -> bool {
        self.0 & u64::from(KVM_REG_RISCV_TYPE_MASK) == u64::from(KVM_REG_RISCV_CSR)
            && self != Self::IPRIO1H
    }

    /// `x1` to `x31`, with the pc in place of `x0`.
    pub const fn core(index: u64) -> Self {
        Self::new(KVM_REG_RISCV_CORE, index)
    }

    /// `f0` to `f31`, as doubles.
    pub const fn float(index: u64) -> Self {
        Self::new(KVM_REG_RISCV_FP_D, index)
    }

    /// Whether the guest has an ISA extension.
    pub const fn isa_extension(id: u64) -> Self {
        Self::new(KVM_REG_RISCV_ISA_EXT | KVM_REG_RISCV_ISA_SINGLE, id)
    }

    /// The same for 64 extensions at once.
    pub const fn isa_extensions(word: u64) -> Self {
        Self::new(KVM_REG_RISCV_ISA_EXT | KVM_REG_RISCV_ISA_MULTI_EN, word)
    }

    /// Whether KVM offers the guest an SBI extension.
    pub const fn sbi_extension(id: u32) -> Self {
        Self::new(KVM_REG_RISCV_SBI_EXT | KVM_REG_RISCV_SBI_SINGLE, id as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::RegId;

    /// The numbers are those of the kernel's Documentation/virt/kvm/api.rst.
    #[test]
    fn ids_match_the_kernel_documentation() {
        assert_eq!(RegId::PC.0, 0x8030_0000_0200_0000);
        assert_eq!(RegId::A7.0, 0x8030_0000_0200_0011);
        assert_eq!(RegId::MODE.0, 0x8030_0000_0200_0020);
        assert_eq!(RegId::SEPC.0, 0x8030_0000_0300_0004);
        assert_eq!(RegId::TIME.0, 0x8030_0000_0400_0001);
    }
}
