//! The constants that fit the BPF programs to the running kernel, found in its BTF.

use std::path::Path;

use btf_rs::{Btf, Type};

use super::{CALL_SIGNAL, Error, KEY, OVERFLOW_SIGNAL};

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";
const MODULE_BTF: &str = "/sys/kernel/btf/kvm";

/// The members whose offsets the programs need, in the order of their `settings`.
const MEMBERS: [&str; 11] = [
    "task_struct.preempt_notifiers.first",
    "task_struct.pending.signal.sig",
    "task_struct.nvcsw",
    "task_struct.nivcsw",
    "kvm_cpu_trap.scause",
    "kvm_vcpu.preempt_notifier.link",
    "kvm_vcpu.arch.guest_context.a0",
    "kvm_vcpu.arch.guest_context.sepc",
    "kvm_vcpu.arch.guest_context.sstatus",
    "kvm_vcpu.arch.guest_csr.vsstatus",
    "kvm_vcpu.arch.guest_csr.vsepc",
];

pub(super) fn for_this_kernel() -> Result<Vec<u64>, Error> {
    let no_btf = |path| move |error: btf_rs::Error| Error::NoBtf(path, error.to_string());
    let mut btf = Btf::from_file(KERNEL_BTF).map_err(no_btf(KERNEL_BTF))?;
    // A module has a `refcnt`, and code that is built in has none.
    if Path::new("/sys/module/kvm/refcnt").exists() {
        btf = Btf::from_split_file(MODULE_BTF, &btf).map_err(no_btf(MODULE_BTF))?;
    }
    let signals = [CALL_SIGNAL, OVERFLOW_SIGNAL].map(|signal| signal.unsigned_abs().into());
    let offsets = MEMBERS
        .iter()
        .map(|path| offset(&btf, path).ok_or(Error::MissingSymbol(path)));
    [KEY]
        .into_iter()
        .chain(signals)
        .map(Ok)
        .chain(offsets)
        .collect()
}

/// The byte offset of `structure.member.member`.
fn offset(btf: &Btf, path: &str) -> Option<u64> {
    let mut names = path.split('.');
    let candidates = btf.resolve_types_by_name(names.next()?).ok()?;
    let outermost = candidates
        .into_iter()
        .find(|found| matches!(found, Type::Struct(_)))?;
    let (_, bits) = names.try_fold((outermost, 0), |(outer, bits), name| {
        let (inner, more) = member(btf, &outer, name)?;
        Some((inner, bits + more))
    })?;
    Some(u64::from(bits / 8))
}

/// A member's type and bit offset. Looks through typedefs, and into members without a name.
fn member(btf: &Btf, outer: &Type, name: &str) -> Option<(Type, u32)> {
    let members = match outer {
        Type::Struct(outer) | Type::Union(outer) => &outer.members,
        Type::Typedef(alias) => return member(btf, &btf.resolve_chained_type(alias).ok()?, name),
        _ => return None,
    };
    members.iter().find_map(|candidate| {
        let inner = || btf.resolve_chained_type(candidate).ok();
        match btf.resolve_name(candidate).unwrap_or_default().as_str() {
            "" => member(btf, &inner()?, name)
                .map(|(found, bits)| (found, candidate.bit_offset() + bits)),
            found if found == name => Some((inner()?, candidate.bit_offset())),
            _ => None,
        }
    })
}
