//! Telling whether a disk has changed since a snapshot, without reading all of it.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::{Block, Disk, DiskOption};
use crate::devices::virtio::Slot;

/// The start of a disk holds its partition table or its superblock, which mounting changes.
const HEAD: u64 = 64 << 10;

/// What a disk looked like. A copy that keeps the file's time has the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    bytes: u64,
    /// Seconds and nanoseconds. A block device has no time that lasts.
    modified: Option<(i64, i64)>,
    head_checksum: u64,
}

impl Stamp {
    /// Names a respect in which two differ.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let respects = [
            (self.bytes != other.bytes, "its size"),
            (self.head_checksum != other.head_checksum, "its contents"),
            (self.modified != other.modified, "its modification time"),
        ];
        let mut respects = respects.into_iter();
        respects.find_map(|(differs, name)| differs.then_some(name))
    }
}

/// A disk, as any thread may look at it.
#[derive(Clone)]
pub struct DiskHandle {
    pub option: DiskOption,
    pub(in crate::devices) device: Arc<Slot<Block>>,
}

impl DiskHandle {
    fn disk(&self) -> Arc<Disk> {
        self.device.with(|mmio| mmio.device.disk.clone())
    }

    /// Waits until a paused disk holds all that was written to it, durably, and until any further
    /// write would get a later time.
    pub fn settle(&self) -> io::Result<()> {
        if self.option.read_only {
            return Ok(());
        }
        while self.device.with(|mmio| mmio.device.worker.is_busy()) {
            sleep(Duration::from_millis(1));
        }
        let disk = self.disk();
        // The flush keeps a failure for the guest to hear of. The sync adds the file's time.
        disk.flush()?;
        disk.file.sync_all()?;
        let file = disk.file.metadata()?;
        // File times advance with the kernel's tick or, on the oldest file systems, in two seconds.
        let grain = Duration::from_millis(if file.mtime_nsec() == 0 { 2020 } else { 20 });
        let age = file.modified()?.elapsed().unwrap_or_default();
        sleep(grain.saturating_sub(age));
        Ok(())
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        let disk = self.disk();
        let mut head = vec![0; disk.len.min(HEAD).try_into().unwrap_or_default()];
        disk.read(0, &mut head)?;
        let file = disk.file.metadata()?;
        Ok(Stamp {
            bytes: if file.is_file() { file.len() } else { disk.len },
            modified: file.is_file().then(|| (file.mtime(), file.mtime_nsec())),
            head_checksum: XxHash64::oneshot(0, &head),
        })
    }
}
