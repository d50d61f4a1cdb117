//! A VM as data: its [`State`] and the pages of its RAM that matter, in a file, in memory or in a dump.
//!
//! A file is as untrusted as a guest: its sizes are checked as it is read, and each part of its state
//! by whatever takes it up. `docs/snapshots.md` describes the format.

mod checkpoint;
mod config;
pub mod dump;
mod file;
mod restore;
mod save;
mod state;
#[cfg(test)]
mod tests;
mod vcpu;
mod writer;

pub use self::checkpoint::Checkpoint;
pub use self::config::{SavedConfig, SavedDisk, stamp_disks};
pub use self::file::{Snapshot, write};
pub use self::restore::Origin;
pub use self::save::{write_dump, write_snapshot};
pub use self::state::{HartState, Processor, State};
pub use self::writer::Written;
pub use crate::kvm::AiaState;
pub use crate::memory::pages::RAM_OFFSET;
use std::io;
use std::path::PathBuf;

/// Why a snapshot cannot be restored.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is {0}; give a file that `hartbreak snapshot` wrote")]
    Foreign(&'static str),
    #[error(
        "it has format version {0}, and this release reads version {known}; use the release that wrote it",
        known = file::VERSION
    )]
    Version(u64),
    #[error("it is damaged: it has {actual} bytes instead of {expected}; copy it again")]
    Length { expected: u64, actual: u64 },
    #[error("it is damaged: {0}; use another copy")]
    Damaged(String),
    #[error("this host is unfit: {0}; restore it on a host like the one that saved it")]
    Unfit(String),
    #[error(
        "its guest uses standard SSE or the legacy console, which this host does not offer; run `hartbreak bridge install` as root"
    )]
    NoBridge,
    #[error(
        "its guest has {saved} {what}, and {given} are given; give all of them in order, or none"
    )]
    Devices {
        what: &'static str,
        saved: usize,
        given: usize,
    },
    #[error("its guest's disk {0:?} {1}; name the disk with --disk")]
    DiskAbsent(PathBuf, &'static str),
    #[error(
        "the disk {0:?} has changed since ({1}), and the guest would corrupt it; give --disk a copy \
         that `cp -p` made when the snapshot was taken"
    )]
    DiskChanged(PathBuf, String),
    #[error(
        "cannot tell whether the block device {0:?} has changed since, as the snapshot has no \
         checksum of all of it; if you are sure that nothing has written to it, add ,unchanged \
         to its --disk"
    )]
    DiskUnknown(PathBuf),
    #[error(transparent)]
    Mismatch(#[from] crate::devices::Mismatch),
    #[error(
        "its events or counters do not fit: {0}; restore it on a host like the one that saved it"
    )]
    Model(#[from] vsbi::Unsound),
}

impl Error {
    fn damaged_unless(sound: bool, what: &str) -> Result<(), Self> {
        sound
            .then_some(())
            .ok_or_else(|| Self::Damaged(what.into()))
    }
}
