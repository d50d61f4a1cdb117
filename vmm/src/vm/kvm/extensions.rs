//! The ISA and SBI extensions that a guest gets, by name.

use kvm_bindings::KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_DBCN;

use super::{Error, RegId, Vcpu};

/// In the order of `KVM_RISCV_ISA_EXT_ID`. Zicfilp and Zicfiss come next, and are left out: KVM
/// gives no access to the landing-pad state, which entering a handler would have to save.
const ISA: &str = "a c d f h i m svpbmt sstc svinval zihintpause zicbom zicboz zbb ssaia v svnapot \
    zba zbs zicntr zicsr zifencei zihpm smstateen zicond zbc zbkb zbkc zbkx zknd zkne zknh zkr zksed \
    zksh zkt zvbb zvbc zvkb zvkg zvkned zvknha zvknhb zvksed zvksh zvkt zfh zfhmin zihintntl zvfh \
    zvfhmin zfa ztso zacas sscofpmf zimop zca zcb zcd zcf zcmop zawrs smnpm ssnpm svade svadu svvptc \
    zabha ziccrse zaamo zalrsc zicbop zfbfmin zvfbfmin zvfbfwma zclsd zilsd zalasr";

/// It follows the last of [`ISA`].
const ZICFILP: u64 = 78;

/// In the order of `KVM_RISCV_SBI_EXT_ID`.
const SBI: &str = "legacy time ipi rfence srst hsm pmu experimental vendor dbcn sta susp fwft mpxy";

/// The order of single letters in an ISA string, which also ranks the `z` extensions.
const LETTERS: &str = "imafdqlcbkjtpvh";

/// The ISA extensions that the vCPU has, in canonical order.
pub fn isa(vcpu: &Vcpu) -> Result<Vec<&'static str>, Error> {
    // Linux before 6.13 knows at most 64 extensions, and has no second word.
    let words = [
        vcpu.get(RegId::isa_extensions(0))?,
        vcpu.get(RegId::isa_extensions(1)).unwrap_or(0),
    ];
    let present = ISA
        .split(' ')
        .enumerate()
        .filter(|(id, _)| words[id / 64] >> (id % 64) & 1 != 0);
    // KVM reports H where the host has it, but cannot nest.
    let mut names: Vec<_> = present
        .map(|(_, name)| name)
        .filter(|&name| name != "h")
        .collect();
    let rank = |letter: u8| LETTERS.bytes().position(|known| known == letter);
    names.sort_by_cached_key(|name| match *name.as_bytes() {
        [letter] => (0, rank(letter), *name),
        [b'z', letter, ..] => (1, rank(letter), *name),
        _ => (2, None, *name),
    });
    Ok(names)
}

/// Turns on what KVM leaves off until asked. Call it before the first run.
pub fn enable_defaults(vcpu: &Vcpu, isa: &[&str]) -> Result<(), Error> {
    // Linux before 6.7 has no debug console, and its guests make do with the 16550.
    let _ = vcpu.set(
        RegId::sbi_extension(KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_DBCN),
        1,
    );
    // A guest could turn landing pads on through FWFT though the device tree does not name them.
    // This fails on a host that has none.
    let _ = vcpu.set(RegId::isa_extension(ZICFILP), 0);
    if isa.contains(&"smstateen") {
        // A kernel that knows nothing of Smstateen would find its user mode locked out.
        vcpu.set(RegId::SSTATEEN0, u64::MAX)?;
    }
    Ok(())
}

/// Hides an extension from the guest. One that the host lacks is hidden already.
pub fn disable(vcpu: &Vcpu, name: &str) -> Result<(), Error> {
    let refusal = |why| Error::CannotDisable {
        name: format!("the extension {name:?}"),
        why,
    };
    let position = |names: &str| {
        (0_u32..)
            .zip(names.split(' '))
            .find(|&(_, known)| known == name)
            .map(|(id, _)| id)
    };
    let reg = position(ISA).map(|id| RegId::isa_extension(id.into()));
    let reg = reg.or_else(|| position(SBI).map(RegId::sbi_extension));
    let reg = reg.ok_or_else(|| {
        refusal("it is unknown; name an ISA or SBI extension, like sstc, pmu or sse")
    })?;
    if vcpu.get(reg).is_ok_and(|on| on != 0) {
        vcpu.set(reg, 0)
            .map_err(|_| refusal("KVM cannot hide it from a guest on this host"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kvm_bindings::*;

    use super::{ISA, SBI, ZICFILP};

    #[test]
    fn names_stand_at_their_ids() {
        let name = |names: &'static str, id: u32| names.split(' ').nth(id as usize);
        assert_eq!(
            name(ISA, KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_SSTC),
            Some("sstc")
        );
        assert_eq!(
            name(ISA, KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_SSCOFPMF),
            Some("sscofpmf")
        );
        assert_eq!(
            name(ISA, KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_ZALRSC),
            Some("zalrsc")
        );
        assert_eq!(
            name(SBI, KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_SUSP),
            Some("susp")
        );
        assert_eq!(ISA.split(' ').count() as u64, ZICFILP);
    }
}
