//! The ISA and SBI extensions that a guest gets, by name.

use super::{Error, KvmVcpu, RegId};

/// Each with its `KVM_RISCV_ISA_EXT_ID`, in the order of an ISA string. H is left out, since KVM
/// reports it and cannot nest. So are Zicfilp and Zicfiss: KVM gives no access to the landing-pad
/// state, which entering a handler would have to save.
#[rustfmt::skip]
const ISA: &[(&str, u8)] = &[
    ("i", 5), ("m", 6), ("a", 0), ("f", 3), ("d", 2), ("c", 1), ("v", 15), ("zicbom", 11),
    ("zicbop", 71), ("zicboz", 12), ("ziccrse", 68), ("zicntr", 19), ("zicond", 24), ("zicsr", 20),
    ("zifencei", 21), ("zihintntl", 48), ("zihintpause", 10), ("zihpm", 22), ("zilsd", 76),
    ("zimop", 55), ("zaamo", 69), ("zabha", 67), ("zacas", 53), ("zalasr", 77), ("zalrsc", 70),
    ("zawrs", 61), ("zfa", 51), ("zfbfmin", 72), ("zfh", 46), ("zfhmin", 47), ("zca", 56),
    ("zcb", 57), ("zcd", 58), ("zcf", 59), ("zclsd", 75), ("zcmop", 60), ("zba", 17), ("zbb", 13),
    ("zbc", 25), ("zbkb", 26), ("zbkc", 27), ("zbkx", 28), ("zbs", 18), ("zknd", 29), ("zkne", 30),
    ("zknh", 31), ("zkr", 32), ("zksed", 33), ("zksh", 34), ("zkt", 35), ("ztso", 52), ("zvbb", 36),
    ("zvbc", 37), ("zvfbfmin", 73), ("zvfbfwma", 74), ("zvfh", 49), ("zvfhmin", 50), ("zvkb", 38),
    ("zvkg", 39), ("zvkned", 40), ("zvknha", 41), ("zvknhb", 42), ("zvksed", 43), ("zvksh", 44),
    ("zvkt", 45), ("smnpm", 62), ("smstateen", 23), ("ssaia", 14), ("sscofpmf", 54), ("ssnpm", 63),
    ("sstc", 8), ("svade", 64), ("svadu", 65), ("svinval", 9), ("svnapot", 16), ("svpbmt", 7),
    ("svvptc", 66),
];

/// Its `KVM_RISCV_ISA_EXT_ID`, which kvm-bindings predates.
const ZICFILP: u64 = 78;

/// In the order of `KVM_RISCV_SBI_EXT_ID`.
const SBI: &str = "legacy time ipi rfence srst hsm pmu experimental vendor dbcn sta susp fwft mpxy";

/// The ISA extensions that the vCPU has, in canonical order.
pub fn isa(vcpu: &KvmVcpu) -> Result<Vec<&'static str>, Error> {
    // Linux before 6.13 knows at most 64 extensions, and has no second word.
    let words = [
        vcpu.get(RegId::isa_extensions(0))?,
        vcpu.get(RegId::isa_extensions(1)).unwrap_or(0),
    ];
    let present = |id: u8| words[usize::from(id / 64)] >> (id % 64) & 1 != 0;
    let names = ISA.iter().filter(|&&(_, id)| present(id));
    Ok(names.map(|&(name, _)| name).collect())
}

/// Turns on what KVM leaves off until asked. Call it before the first run.
pub fn enable_defaults(vcpu: &KvmVcpu) {
    // Linux before 6.7 has no debug console, and its guests make do with the 16550.
    let _ = set_sbi(vcpu, "dbcn", true);
    // A guest could turn landing pads on through FWFT though the device tree does not name them.
    // This fails on a host that has none.
    let _ = vcpu.set(RegId::isa_extension(ZICFILP), 0);
}

/// Whether KVM serves one of its SBI extensions. It has "pmu" only on a host with Sscofpmf.
pub fn offers_sbi(vcpu: &KvmVcpu, name: &str) -> bool {
    sbi_register(name).is_some_and(|reg| vcpu.get(reg).is_ok_and(|on| on != 0))
}

pub fn set_sbi(vcpu: &KvmVcpu, name: &str, on: bool) -> Result<(), Error> {
    sbi_register(name).map_or(Ok(()), |reg| vcpu.set(reg, on.into()))
}

/// Whether the host has an ISA extension, be it hidden from the guest or not.
pub fn host_has(vcpu: &KvmVcpu, name: &str) -> bool {
    isa_register(name).is_some_and(|reg| vcpu.get(reg).is_ok())
}

fn isa_register(name: &str) -> Option<RegId> {
    let (_, id) = ISA.iter().find(|&&(known, _)| known == name)?;
    Some(RegId::isa_extension((*id).into()))
}

fn sbi_register(name: &str) -> Option<RegId> {
    let (id, _) = (0..)
        .zip(SBI.split(' '))
        .find(|&(_, known)| known == name)?;
    Some(RegId::sbi_extension(id))
}

/// Hides an extension from the guest. One that the host lacks is hidden already.
pub fn disable(vcpu: &KvmVcpu, name: &str) -> Result<(), Error> {
    let refusal = |why| Error::CannotDisable {
        name: format!("the extension {name:?}"),
        why,
    };
    let reg = isa_register(name)
        .or_else(|| sbi_register(name))
        .ok_or_else(|| {
            refusal("it is unknown; name an ISA or SBI extension, like svpbmt, pmu or sse")
        })?;
    if vcpu.get(reg).is_ok_and(|on| on != 0) {
        vcpu.set(reg, 0)
            .map_err(|_| refusal("KVM cannot hide it from a guest on this host"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {

    use super::ISA;

    #[cfg(target_arch = "riscv64")]
    #[test]
    fn names_have_kvms_ids() {
        use kvm_bindings::*;

        use super::SBI;

        for (name, id) in [
            ("a", KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_A),
            ("sstc", KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_SSTC),
            ("sscofpmf", KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_SSCOFPMF),
            ("zalrsc", KVM_RISCV_ISA_EXT_ID_KVM_RISCV_ISA_EXT_ZALRSC),
        ] {
            assert!(ISA.contains(&(name, id.try_into().unwrap())), "{name}");
        }
        let suspend = KVM_RISCV_SBI_EXT_ID_KVM_RISCV_SBI_EXT_SUSP;
        assert_eq!(SBI.split(' ').nth(suspend as usize), Some("susp"));
    }

    /// Single letters, then `z` extensions by the rank of their second letter, then the rest.
    #[test]
    fn the_order_is_canonical() {
        let rank = |letter| "imafdqlcbkjtpvh".bytes().position(|known| known == letter);
        assert!(ISA.is_sorted_by_key(|&(name, _)| match *name.as_bytes() {
            [letter] => (0, rank(letter), name),
            [b'z', letter, ..] => (1, rank(letter), name),
            _ => (2, None, name),
        }));
    }
}
