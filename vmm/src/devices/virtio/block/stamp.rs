//! Telling whether a disk has changed since a snapshot.
//!
//! A file's modification time tells. A block device has no time that lasts, and the kernel's write
//! counters end with the boot and miss other machines' writes, so all of its contents are read.

use std::hash::Hasher;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::Block;
use super::disk::Disk;
use crate::config::DiskConfig;
use crate::devices::virtio::Slot;
use crate::sys::index;
use crate::sys::progress::Progress;

/// The start of a disk holds its partition table or its superblock, which mounting changes.
const HEAD: u64 = 64 << 10;
/// The largest block device that is read whole. That takes about half a minute at 500 MB/s.
const MAX_CHECKSUMMED: u64 = 16 << 30;
const CHUNK: u64 = 256 << 10;

/// What a disk looked like. A copy that keeps the file's time has the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    bytes: u64,
    /// Seconds and nanoseconds. A block device has no time that lasts.
    modified: Option<(i64, i64)>,
    head_checksum: u64,
    /// Over all of a block device, unless it is too large.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksum: Option<u64>,
}

/// What can be said of a disk, given an earlier [`Stamp`].
pub enum Comparison {
    Same,
    /// It differs as this says, with both values.
    Changed(String),
    /// Its size and its start are the same, and the stamp says no more.
    Unknown,
}

/// A disk, as any thread may look at it.
#[derive(Clone)]
pub struct DiskHandle {
    pub option: DiskConfig,
    pub(in crate::devices) device: Arc<Slot<Block>>,
}

impl DiskHandle {
    fn disk(&self) -> Arc<Disk> {
        self.device.with(|virtio| virtio.device.disk.clone())
    }

    /// Waits until a paused disk holds all that was written to it, durably, and until any further
    /// write would get a later time.
    pub fn settle(&self) -> io::Result<()> {
        if self.option.read_only {
            return Ok(());
        }
        while self.device.with(|virtio| virtio.device.worker.is_busy()) {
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

    /// How many writes the guest has started, in all its boots. This never waits for the disk.
    pub fn writes(&self) -> u64 {
        self.device.with(|virtio| virtio.device.writes)
    }

    pub fn stamp(&self, progress: Progress) -> io::Result<Stamp> {
        let (disk, mut stamp) = (self.disk(), self.quick_stamp()?);
        if stamp.modified.is_none() && disk.len <= MAX_CHECKSUMMED {
            stamp.checksum = Some(checksum(&disk, disk.len, progress)?);
        }
        Ok(stamp)
    }

    pub fn compare(&self, saved: &Stamp, progress: Progress) -> io::Result<Comparison> {
        let (disk, now) = (self.disk(), self.quick_stamp()?);
        let changed = |what, saved: String, now: String| {
            Comparison::Changed(format!("its {what} {saved}, and now {now}"))
        };
        let contents = |saved: u64, now: u64| {
            changed(
                "contents had the checksum",
                format!("{saved:x}"),
                format!("{now:x}"),
            )
        };
        let size = |stamp: &Stamp| format!("{} bytes", stamp.bytes);
        let time = |stamp: &Stamp| match stamp.modified {
            Some((seconds, nanoseconds)) => format!("@{seconds}.{nanoseconds:09}"),
            None => "none".into(),
        };
        Ok(match (saved.checksum, saved.modified) {
            _ if saved.bytes != now.bytes => changed("size was", size(saved), size(&now)),
            _ if saved.head_checksum != now.head_checksum => {
                contents(saved.head_checksum, now.head_checksum)
            }
            (Some(saved), _) => match checksum(&disk, disk.len, progress)? {
                now if now == saved => Comparison::Same,
                now => contents(saved, now),
            },
            (None, modified) if modified != now.modified => {
                changed("modification time was", time(saved), time(&now))
            }
            (None, Some(_)) => Comparison::Same,
            (None, None) => Comparison::Unknown,
        })
    }

    /// All but the checksum of the whole.
    fn quick_stamp(&self) -> io::Result<Stamp> {
        let disk = self.disk();
        let file = disk.file.metadata()?;
        if !file.is_file() {
            // A write through one of its partitions, or from another machine, bypasses this cache.
            fadvise(&disk.file, 0, None, Advice::DontNeed)?;
        }
        Ok(Stamp {
            bytes: if file.is_file() { file.len() } else { disk.len },
            modified: file.is_file().then(|| (file.mtime(), file.mtime_nsec())),
            head_checksum: checksum(&disk, disk.len.min(HEAD), &mut |_, _| Ok(()))?,
            checksum: None,
        })
    }
}

/// Of a disk's first so many bytes.
fn checksum(disk: &Disk, bytes: u64, progress: Progress) -> io::Result<u64> {
    let (mut hasher, mut buffer) = (XxHash64::default(), Vec::new());
    for offset in (0..bytes).step_by(index(CHUNK)) {
        buffer.resize(index(CHUNK.min(bytes - offset)), 0);
        disk.read(offset, &mut buffer)?;
        hasher.write(&buffer);
        progress(offset, bytes)?;
    }
    Ok(hasher.finish())
}
