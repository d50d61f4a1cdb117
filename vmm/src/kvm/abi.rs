//! The numbers of Linux's `arch/riscv/include/uapi/asm/kvm.h` that we use. kvm-bindings has them
//! only in a build for RISC-V, where a test compares the two.

macro_rules! constants {
    ($($name:ident = $value:expr;)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(all(test, target_arch = "riscv64"))]
        #[test]
        fn constants_match_kvm_bindings() {
            $(assert_eq!(i64::from($name.cast_signed()), i64::from(kvm_bindings::$name));)*
        }
    };
}

constants! {
    KVM_INTERRUPT_SET = u32::MAX;
    KVM_INTERRUPT_UNSET = u32::MAX - 1;
    KVM_REG_RISCV_CONFIG = 1 << 24;
    KVM_REG_RISCV_CORE = 2 << 24;
    KVM_REG_RISCV_CSR = 3 << 24;
    KVM_REG_RISCV_TIMER = 4 << 24;
    KVM_REG_RISCV_FP_F = 5 << 24;
    KVM_REG_RISCV_FP_D = 6 << 24;
    KVM_REG_RISCV_ISA_EXT = 7 << 24;
    KVM_REG_RISCV_SBI_EXT = 8 << 24;
    KVM_REG_RISCV_VECTOR = 9 << 24;
    KVM_REG_RISCV_SBI_STATE = 10 << 24;
    KVM_REG_RISCV_CSR_AIA = 1 << 16;
    KVM_REG_RISCV_CSR_SMSTATEEN = 2 << 16;
    KVM_REG_RISCV_ISA_MULTI_EN = 1 << 16;
    KVM_DEV_RISCV_AIA_GRP_CONFIG = 0;
    KVM_DEV_RISCV_AIA_GRP_ADDR = 1;
    KVM_DEV_RISCV_AIA_GRP_CTRL = 2;
    KVM_DEV_RISCV_AIA_GRP_APLIC = 3;
    KVM_DEV_RISCV_AIA_GRP_IMSIC = 4;
    KVM_DEV_RISCV_AIA_CONFIG_MODE = 0;
    KVM_DEV_RISCV_AIA_CONFIG_IDS = 1;
    KVM_DEV_RISCV_AIA_CONFIG_SRCS = 2;
    KVM_DEV_RISCV_AIA_CONFIG_HART_BITS = 5;
    KVM_DEV_RISCV_AIA_MODE_EMUL = 0;
    KVM_DEV_RISCV_AIA_CTRL_INIT = 0;
    KVM_DEV_RISCV_AIA_IMSIC_ISEL_BITS = 12;
}
