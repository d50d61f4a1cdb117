//! `query-kernel`: where a client finds the guest's symbols, and how far they have moved.

use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use super::{Result, now};
use crate::qmp::Error;
use crate::symbols::{KernelInfo, KernelSymbols};
use crate::vm::BUILT_IN_GUEST;
use crate::vm::control::Control;
use crate::vm::kvm::RegId;

pub fn query(control: &mut Control) -> Result {
    let machine = &control.machine;
    let vectors = machine
        .shared
        .on_all(|hart| hart.registers.settled()?.get(RegId::STVEC));
    let symbols = match (&machine.options.kernel, machine.boot.kernel.file()) {
        (None, _) if machine.options.kernel_unknown => KernelSymbols::Gone,
        (None, _) => KernelSymbols::built_in(BUILT_IN_GUEST).map_err(Error::new)?,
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
