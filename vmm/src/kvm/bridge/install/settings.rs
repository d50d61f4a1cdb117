//! Fits the BPF programs to the running kernel, by what its BTF says.

use std::path::Path;

use btf_rs::{Btf, Type};

use super::Error;
use crate::kvm::bridge::KEY;
use crate::sys::signals::Signal;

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

static PROGRAMS: &[u8] = include_bytes!(env!("HARTBREAK_BRIDGE"));

/// A call to the helper that `hooks.bpf.c` invents to stand for `bpf_rdonly_cast`.
const PLACEHOLDER_CALL: [u8; 8] = [0x85, 0x00, 0, 0, 0x57, 0xca, 0xa5, 0x7e];
/// A call to a kernel function, less its BTF ID. aya cannot make one.
const KERNEL_CALL: [u8; 4] = [0x85, 0x20, 0, 0];

pub(super) struct Fitted {
    pub object: Vec<u8>,
    /// The value of the programs' `settings`.
    pub settings: Vec<u64>,
}

pub(super) fn for_this_kernel() -> Result<Fitted, Error> {
    let no_btf = |path| move |error: btf_rs::Error| Error::NoBtf(path, error.to_string());
    let mut btf = Btf::from_file(KERNEL_BTF).map_err(no_btf(KERNEL_BTF))?;
    let cast = id(&btf, "bpf_rdonly_cast", |found| {
        matches!(found, Type::Func(_))
    })?;
    // Any structure of nothing but words would do.
    let words = id(&btf, "pt_regs", |found| matches!(found, Type::Struct(_)))?;
    // A module has a `refcnt`, and code that is built in has none.
    if Path::new("/sys/module/kvm/refcnt").exists() {
        btf = Btf::from_split_file(MODULE_BTF, &btf).map_err(no_btf(MODULE_BTF))?;
    }
    let signals =
        [Signal::BridgedCall, Signal::KvmOverflow, Signal::Kick].map(|signal| signal as u64);
    let offsets = MEMBERS
        .iter()
        .map(|path| offset(&btf, path).ok_or(Error::MissingSymbol(path)));
    let constants = [KEY].into_iter().chain(signals).chain([words.into()]);
    let settings = constants.map(Ok).chain(offsets).collect::<Result<_, _>>()?;

    let mut object = PROGRAMS.to_vec();
    for instruction in object
        .chunks_exact_mut(8)
        .filter(|instruction| **instruction == PLACEHOLDER_CALL)
    {
        instruction.copy_from_slice(&[KERNEL_CALL, cast.to_le_bytes()].concat());
    }
    Ok(Fitted { object, settings })
}

fn id(btf: &Btf, name: &'static str, is_kind: fn(&Type) -> bool) -> Result<u32, Error> {
    let mut ids = btf.resolve_ids_by_name(name).into_iter().flatten();
    ids.find(|&id| {
        btf.resolve_type_by_id(id)
            .is_ok_and(|found| is_kind(&found))
    })
    .ok_or(Error::MissingSymbol(name))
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
