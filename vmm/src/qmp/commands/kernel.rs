//! `query-kernel` and `query-memory`: where a client finds the guest's symbols, how far they have
//! moved, and what it needs to check them.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use super::{Answer, now};
use crate::arch::paging::{AddressSpace, Unmapped};
use crate::boot::BUILT_IN_GUEST;
use crate::inspect::symbols::{KernelInfo, KernelSymbols, MemoryContents, QueryMemory};
use crate::kvm::{self, RegId};
use crate::machine::{Machine, Result};
use crate::sys::index;
use crate::vcpu::Vcpu;

pub fn query(machine: &mut Machine) -> Result<Answer> {
    let trap_vectors = machine
        .shared
        .try_on_all(|vcpu| vcpu.register(RegId::STVEC))?;
    let symbols = match (&machine.config.kernel, machine.boot.kernel.file()) {
        (None, _) if machine.config.kernel_unknown => KernelSymbols::Gone,
        (None, _) => KernelSymbols::built_in(BUILT_IN_GUEST)?,
        (Some(_), _) if machine.boot.kernel.is_rewritten() => KernelSymbols::Gone,
        (Some(name), Some(file)) => KernelSymbols::File {
            name: name.display().to_string(),
            path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into(),
            inode: file.metadata()?.ino(),
        },
        (Some(_), None) => KernelSymbols::Gone,
    };
    now(KernelInfo {
        trap_vectors,
        symbols,
    })
}

/// Reads through the first hart that maps the address. A stopped hart's page tables may have been
/// freed, so those come last, for a guest that has ended.
pub fn memory(machine: &mut Machine, range: QueryMemory) -> Result<Answer> {
    if range.size > QueryMemory::MAX_SIZE {
        let most = QueryMemory::MAX_SIZE;
        return Err(format!("the size must be at most {most} bytes").into());
    }
    for stopped in [false, true] {
        for hart in 0..machine.hart_count() {
            let data = (machine.shared).on_vcpu(hart, move |vcpu| read(vcpu, range, stopped));
            let data = data?;
            if !data.is_empty() {
                return now(MemoryContents { data });
            }
        }
    }
    now(MemoryContents { data: Vec::new() })
}

/// Runs on the hart's thread, so that the guest cannot free these page tables meanwhile.
fn read(
    vcpu: &mut Vcpu,
    QueryMemory { address, size }: QueryMemory,
    stopped: bool,
) -> std::result::Result<Vec<u8>, kvm::Error> {
    let satp = vcpu.register(RegId::SATP)?;
    if vcpu.registers.vcpu().is_stopped()? != stopped {
        return Ok(Vec::new());
    }
    let space = AddressSpace::new(&vcpu.shared.ram.memory, satp);
    let mut data = vec![0; index(size)];
    if let Err(Unmapped(end)) = space.read(address, &mut data) {
        data.truncate(index(end.wrapping_sub(address)));
    }
    Ok(data)
}
