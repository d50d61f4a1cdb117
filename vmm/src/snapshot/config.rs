//! The options that made a VM, which make it again.

use std::io;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use vsbi::abi::sse::EventId;

use super::Error;
use crate::arch::layout::{PAGE_SIZE, RAM_BASE, VIRTIO_SLOTS};
use crate::config::{DiskConfig, NetConfig, VmConfig};
use crate::devices::{Comparison, DiskHandle, Stamp};
use crate::sys::progress::{Progress, ProgressBar};

/// RISC-V's physical addresses have 56 bits.
const MAX_MEMORY: u64 = (1 << 56) - RAM_BASE;
const MAX_NAMES: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedConfig {
    pub cpus: NonZeroUsize,
    pub memory: u64,
    /// As `--disable-ext` names them.
    pub hidden: Vec<String>,
    /// The numbers of `--sse-event`, and of `--nmi-event`.
    pub sse_events: Vec<u32>,
    pub nmi_event: u32,
    /// The command line, if the guest is the built-in one. A reboot needs no more than that.
    pub built_in: Option<String>,
    pub disks: Vec<SavedDisk>,
    pub nets: Vec<SavedNet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedDisk {
    /// Absolute. One that is not UTF-8 is mangled, and has to be given again.
    pub path: String,
    pub read_only: bool,
    pub stamp: Stamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedNet {
    pub tap: String,
    pub mac: [u8; 6],
}

impl SavedConfig {
    /// The disks are left for [`stamp_disks`], which may have to wait for them.
    pub fn of(config: &VmConfig, has_aia: bool, has_kvm_pmu: bool) -> Self {
        // The guest has found these missing, so a host that has them must keep them from it.
        let missing = [("kvm-pmu", has_kvm_pmu), ("aia", has_aia)].into_iter();
        let missing = missing.filter_map(|(name, has)| (!has).then_some(name));
        let missing = missing.filter(|name| !config.disables(name));
        let net = |net: &NetConfig| SavedNet {
            tap: net.tap.clone(),
            mac: net.address(),
        };
        let hidden = config.disable_ext.iter().cloned();
        Self {
            cpus: config.cpus,
            memory: config.memory,
            hidden: hidden.chain(missing.map(String::from)).collect(),
            sse_events: config.sse_events.iter().map(|event| event.0).collect(),
            nmi_event: config.nmi_event.0,
            built_in: config.runs_built_in().then(|| config.cmdline.clone()),
            disks: Vec::new(),
            nets: config.devices.net.iter().map(net).collect(),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        Error::damaged_unless(
            (1..=MAX_MEMORY).contains(&self.memory) && self.memory.is_multiple_of(PAGE_SIZE),
            "its memory has an impossible size",
        )?;
        let names = self.hidden.iter().map(String::len);
        let paths = self.disks.iter().map(|disk| disk.path.len());
        let is_tap = |net: &SavedNet| format!("tap={}", net.tap).parse::<NetConfig>().is_ok();
        Error::damaged_unless(
            self.hidden.len().max(self.sse_events.len()) <= MAX_NAMES
                && self.disks.len() + self.nets.len() < VIRTIO_SLOTS as usize
                && names.chain(paths).all(|length| length < 4096)
                && self
                    .nets
                    .iter()
                    .all(|net| net.tap.len() < libc::IFNAMSIZ && is_tap(net)),
            "its options are ones that no VM has",
        )
    }

    /// `given`, completed to the options of this VM. Devices that are given replace the saved ones.
    pub fn complete(&self, given: &VmConfig) -> Result<VmConfig, Error> {
        let mut config = given.clone();
        (config.cpus, config.memory) = (self.cpus, self.memory);
        config.disable_ext = self.hidden.clone();
        config.sse_events = self.sse_events.iter().copied().map(EventId).collect();
        config.nmi_event = EventId(self.nmi_event);
        match &self.built_in {
            _ if given.kernel.is_some() => {}
            Some(cmdline) if given.cmdline.is_empty() => config.cmdline = cmdline.clone(),
            Some(_) => {}
            None => config.kernel_unknown = true,
        }

        let devices = &mut config.devices;
        if devices.disk.is_empty() {
            devices.disk = (self.disks.iter().map(SavedDisk::find)).collect::<Result<_, _>>()?;
        }
        if devices.net.is_empty() {
            let net = |net: &SavedNet| NetConfig {
                tap: net.tap.clone(),
                mac: None,
            };
            devices.net = self.nets.iter().map(net).collect();
        }
        for (what, saved, given) in [
            ("disks", self.disks.len(), devices.disk.len()),
            ("network devices", self.nets.len(), devices.net.len()),
        ] {
            if saved != given {
                return Err(Error::Devices { what, saved, given });
            }
        }
        for (disk, saved) in devices.disk.iter_mut().zip(&self.disks) {
            disk.read_only |= saved.read_only;
        }
        for (net, saved) in devices.net.iter_mut().zip(&self.nets) {
            net.mac.get_or_insert(saved.mac);
        }
        Ok(config)
    }

    /// Checks that the guest will find each disk as it left it.
    pub fn check_disks(&self, disks: &[DiskHandle]) -> Result<(), Error> {
        for (saved, disk) in self.disks.iter().zip(disks) {
            let (option, mut meter) = (&disk.option, None);
            let mut show = |done, total| {
                let meter = meter.get_or_insert_with(|| ProgressBar::new("checking a disk of"));
                meter.show(done, total);
                Ok(())
            };
            match disk.compare(&saved.stamp, &mut show)? {
                Comparison::Changed(how) => {
                    return Err(Error::DiskChanged(option.path.clone(), how));
                }
                Comparison::Unknown if !option.unchanged => {
                    return Err(Error::DiskUnknown(option.path.clone()));
                }
                Comparison::Same | Comparison::Unknown => {}
            }
        }
        Ok(())
    }
}

impl SavedDisk {
    /// A file from elsewhere must not be able to hand its guest one of this host's drives. Any
    /// other file it can name only by knowing its length, its time and its first 64 KiB.
    fn find(&self) -> Result<DiskConfig, Error> {
        let path = PathBuf::from(&self.path);
        match path.metadata().map(|file| file.file_type()) {
            Ok(kind) if kind.is_file() => Ok(DiskConfig {
                path,
                read_only: self.read_only,
                unchanged: false,
            }),
            Ok(kind) if kind.is_block_device() => Err(Error::DiskAbsent(
                path,
                "is a block device, which is attached only on request",
            )),
            _ => Err(Error::DiskAbsent(path, "is no longer there")),
        }
    }
}

/// Describes the disks of a paused VM, once they have come to rest.
pub fn stamp_disks(disks: &[DiskHandle], progress: Progress) -> io::Result<Vec<SavedDisk>> {
    let describe = |disk: &DiskHandle| {
        disk.settle()?;
        let path = std::path::absolute(&disk.option.path)?;
        Ok(SavedDisk {
            path: path.to_string_lossy().into(),
            read_only: disk.option.read_only,
            stamp: disk.stamp(progress)?,
        })
    };
    disks.iter().map(describe).collect()
}
