//! `query-kernel` and `query-memory`: where a client finds the guest's symbols, how far they have
//! moved, and what it needs to check them.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use super::{Result, now};
use crate::paging::{AddressSpace, Unmapped};
use crate::qmp::Error;
use crate::snapshot::pages::index;
use crate::symbols::{KernelInfo, KernelSymbols, MemoryContents, QueryMemory};
use crate::vm::BUILT_IN_GUEST;
use crate::vm::control::Control;
use crate::vm::hart::Hart;
use crate::vm::kvm::{self, RegId};

pub fn query(control: &mut Control) -> Result {
    let machine = &control.machine;
    let vectors = machine
        .shared
        .on_all(|hart| hart.registers.settled()?.get(RegId::STVEC));
    let symbols = match (&machine.options.kernel, machine.boot.kernel.file()) {
        (None, _) if machine.options.kernel_unknown => KernelSymbols::Gone,
        (None, _) => KernelSymbols::built_in(BUILT_IN_GUEST).map_err(Error::new)?,
        (Some(_), _) if machine.boot.kernel.is_rewritten() => KernelSymbols::Gone,
        (Some(name), Some(file)) => KernelSymbols::File {
            name: name.display().to_string(),
            path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into(),
            inode: file.metadata().map_err(Error::new)?.ino(),
        },
        (Some(_), None) => KernelSymbols::Gone,
    };
    now(KernelInfo {
        trap_vectors: vectors
            .into_iter()
            .map(|vector| vector.map_err(Error::new))
            .collect::<Result<_>>()?,
        symbols,
    })
}

/// Reads through the first hart that maps the address. A stopped hart's page tables may have been
/// freed, so those come last, for a guest that has ended.
pub fn memory(control: &mut Control, range: QueryMemory) -> Result {
    if range.size > QueryMemory::MAX_SIZE {
        let most = QueryMemory::MAX_SIZE;
        return Err(Error::new(format!("the size must be at most {most} bytes")));
    }
    let machine = &control.machine;
    for stopped in [false, true] {
        for hart in 0..machine.hart_count() {
            let data = (machine.shared).on_hart(hart, move |hart| read(hart, range, stopped));
            let data = data.map_err(Error::new)?;
            if !data.is_empty() {
                return now(MemoryContents { data });
            }
        }
    }
    now(MemoryContents { data: Vec::new() })
}

/// Runs on the hart's thread, so that the guest cannot free these page tables meanwhile.
fn read(
    hart: &mut Hart,
    QueryMemory { address, size }: QueryMemory,
    stopped: bool,
) -> std::result::Result<Vec<u8>, kvm::Error> {
    let vcpu = hart.registers.settled()?;
    if vcpu.is_stopped()? != stopped {
        return Ok(Vec::new());
    }
    let space = AddressSpace::new(&hart.shared.ram.memory, vcpu.get(RegId::SATP)?);
    let mut data = vec![0; index(size)];
    if let Err(Unmapped(end)) = space.read(address, &mut data) {
        data.truncate(index(end.wrapping_sub(address)));
    }
    Ok(data)
}
