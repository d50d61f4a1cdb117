//! Register IDs for `KVM_GET_ONE_REG` and `KVM_SET_ONE_REG`.

use kvm_bindings::{
    KVM_REG_RISCV, KVM_REG_SIZE_MASK, KVM_REG_SIZE_SHIFT, KVM_REG_SIZE_U32, KVM_REG_SIZE_U64,
};

use super::abi::*;

/// Names one of a vCPU's registers. Those made here are 64 bits wide, but for [`RegId::FCSR`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegId(pub u64);

/// Registers that stand for the fields of one of KVM's structures, by their places in it.
macro_rules! fields {
    ($($group:expr, $structure:ident { $($name:ident $field:ident $index:literal),* })*) => {
        impl RegId {
            $($(pub const $name: Self = Self::new($group, $index);)*)*
        }

        #[cfg(all(test, target_arch = "riscv64"))]
        #[test]
        fn fields_match_kvm_bindings() {
            $($(assert_eq!(std::mem::offset_of!(kvm_bindings::$structure, $field) / 8, $index);)*)*
        }
    };
}

fields! {
    KVM_REG_RISCV_CORE, kvm_riscv_core { MODE mode 32 }
    KVM_REG_RISCV_CSR, kvm_riscv_csr {
        SSTATUS sstatus 0, SIE sie 1, STVEC stvec 2, SSCRATCH sscratch 3, SEPC sepc 4,
        SCAUSE scause 5, STVAL stval 6, SIP sip 7, SATP satp 8, SCOUNTEREN scounteren 9
    }
    KVM_REG_RISCV_CSR | KVM_REG_RISCV_CSR_AIA, kvm_riscv_aia_csr { IPRIO1H iprio1h 5 }
    KVM_REG_RISCV_CSR | KVM_REG_RISCV_CSR_SMSTATEEN, kvm_riscv_smstateen_csr { SSTATEEN0 sstateen0 0 }
    KVM_REG_RISCV_SBI_STATE, kvm_riscv_sbi_sta { STEAL_TIME_PAGE shmem_lo 0, STEAL_TIME_HIGH shmem_hi 1 }
    KVM_REG_RISCV_TIMER, kvm_riscv_timer { TIMEBASE frequency 0, TIME time 1, TIMER_COMPARE compare 2 }
    KVM_REG_RISCV_CONFIG, kvm_riscv_config {
        CBOM_BLOCK zicbom_block_size 1, MVENDORID mvendorid 2, MARCHID marchid 3, MIMPID mimpid 4,
        CBOZ_BLOCK zicboz_block_size 5, SATP_MODE satp_mode 6
    }
}

impl RegId {
    pub const PC: Self = Self::core(0);
    pub const A0: Self = Self::core(10);
    pub const A1: Self = Self::core(11);
    pub const A6: Self = Self::core(16);
    pub const A7: Self = Self::core(17);
    /// Follows `satp_mode` since Linux 6.18, which kvm-bindings predates.
    pub const CBOP_BLOCK: Self = Self(Self::SATP_MODE.0 + 1);

    /// It follows `f31`, and is the one register here that has 32 bits.
    pub const FCSR: Self = Self(Self::float(32).0 & !KVM_REG_SIZE_MASK | KVM_REG_SIZE_U32);

    const fn new(group: u32, index: u64) -> Self {
        Self(KVM_REG_RISCV.cast_unsigned() | KVM_REG_SIZE_U64 | group as u64 | index)
    }

    /// Whether KVM moves it to a CSR of the CPU that runs the guest. RV64 has no `iprio1h`.
    pub fn is_hardware_csr(self) -> bool {
        self.group() == KVM_REG_RISCV_CSR && self != Self::IPRIO1H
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
        Self::new(KVM_REG_RISCV_ISA_EXT, id)
    }

    /// The same for 64 extensions at once.
    pub const fn isa_extensions(word: u64) -> Self {
        Self::new(KVM_REG_RISCV_ISA_EXT | KVM_REG_RISCV_ISA_MULTI_EN, word)
    }

    /// Whether KVM offers the guest an SBI extension.
    pub const fn sbi_extension(id: u64) -> Self {
        Self::new(KVM_REG_RISCV_SBI_EXT, id)
    }

    pub(super) fn group(self) -> u32 {
        vsbi::abi::low_word(self.0) & 0xff << 24
    }

    pub(super) fn bytes(self) -> usize {
        1 << ((self.0 & KVM_REG_SIZE_MASK) >> KVM_REG_SIZE_SHIFT)
    }

    /// Whether it holds what the guest has done or seen, and takes the value back. Extensions
    /// follow from the options, and the timer and `sip` cannot be put back by writing them.
    pub fn is_state(self) -> bool {
        match self.group() {
            KVM_REG_RISCV_CONFIG => [Self::MVENDORID, Self::MARCHID, Self::MIMPID].contains(&self),
            KVM_REG_RISCV_CSR => self != Self::SIP,
            KVM_REG_RISCV_CORE | KVM_REG_RISCV_FP_F | KVM_REG_RISCV_FP_D => true,
            KVM_REG_RISCV_VECTOR | KVM_REG_RISCV_SBI_STATE => true,
            _ => false,
        }
    }

    /// Whether KVM takes it only before the vCPU's first run.
    pub fn is_fixed_by_running(self) -> bool {
        self.group() == KVM_REG_RISCV_CONFIG
    }

    /// What a message calls it.
    pub fn describe(self) -> String {
        match self.group() {
            KVM_REG_RISCV_VECTOR => "vector registers, which may have another length".into(),
            _ => format!("register {:#x}", self.0),
        }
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
