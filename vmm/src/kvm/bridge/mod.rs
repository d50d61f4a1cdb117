//! The bridge: BPF programs that bring a guest's standard SSE calls to us from a stock KVM, which
//! would answer them itself. Root installs them once, and any VM then holds a [`Bridge`].

mod bpf;
#[cfg_attr(not(target_arch = "riscv64"), path = "unsupported.rs")]
mod install;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use self::install::{install, remove, status};
use super::transport::Transport;
use crate::sys::file_lock::lock_whole;

/// Only root can see pinned programs, so the installer leaves an empty file here that everyone can
/// read. Each VM holds a read lock on it. Removal takes a write lock, which needs write permission:
/// no user can lock another out.
const FOLDER: &str = "/run/hartbreak-bridge";

/// Marks a `KVM_RUN` as ours. It is a hash (FNV-1a) of the programs' source, so a VMM never talks
/// to another version of them.
const KEY: u64 = {
    let source = include_bytes!("hooks.bpf.c");
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325_u64, 0);
    while index < source.len() {
        hash = (hash ^ source[index] as u64).wrapping_mul(0x100_0000_01b3);
        index += 1;
    }
    hash
};

/// The file that says that this build's programs are installed.
fn announcement() -> PathBuf {
    Path::new(FOLDER).join(format!("{KEY:016x}"))
}

/// Keeps the bridge from being removed.
pub struct Bridge {
    _lock: File,
}

impl Bridge {
    /// `None` if the bridge is not installed.
    pub fn find() -> Option<Self> {
        let file = File::open(announcement()).ok()?;
        // A file with no name was removed between the open and the lock.
        let is_held = lock_whole(&file, true).ok()? && file.metadata().ok()?.nlink() > 0;
        is_held.then_some(Self { _lock: file })
    }

    /// One for each vCPU, made on its thread.
    pub fn transport(&self) -> Box<dyn Transport> {
        Box::<bpf::Bpf>::default()
    }
}
