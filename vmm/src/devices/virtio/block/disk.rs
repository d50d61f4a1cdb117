//! The host's end of a block device: a raw image or a block device, opened and locked.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{OFlags, fcntl_setfl, fstatfs};

use crate::config::DiskConfig;
use crate::devices::virtio::buffers::Buffers;
use crate::sys::file_lock::{self, Use};
use crate::sys::output_file;

/// Formats that a guest would take for a raw disk and ruin: an offset, a magic, and the name
/// that `qemu-img` knows.
const FORMATS: [(usize, &[u8], &str); 5] = [
    (0, b"QFI\xfb", "qcow2"),
    (0, b"KDMV", "vmdk"),
    (0, b"vhdxfile", "vhdx"),
    (0, b"conectix", "vpc"),
    (0x40, b"\x7f\x10\xda\xbe", "vdi"),
];

/// Why a disk cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("no such file; the form is FILE or FILE,ro")]
    Missing,
    #[error("{0}; add ,ro to attach it read-only")]
    NotWritable(io::Error),
    #[error("it is neither a file nor a block device")]
    Kind,
    #[error("it is empty; give it a size with truncate -s")]
    Empty,
    #[error("it is in use; stop what has it open or mounted, or let every user attach it with ,ro")]
    InUse,
    #[error("it is in use as {0}; attach another file")]
    InUseAs(Use),
    #[error(
        "it is a {format} image, and only raw ones are supported; convert it with: qemu-img convert -f {format} -O raw {} disk.raw",
        shell_word(.path)
    )]
    Format { format: &'static str, path: PathBuf },
}

/// Quotes a path, so that the command in a message is safe to paste.
fn shell_word(path: &std::path::Path) -> String {
    let text = path.to_string_lossy().replace(char::is_control, "?");
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub struct Disk {
    pub(super) file: File,
    pub len: u64,
    pub read_only: bool,
    /// On tmpfs, where no access waits for a device.
    pub in_memory: bool,
    flush_failed: AtomicBool,
}

impl Disk {
    pub fn open(
        DiskConfig {
            path, read_only, ..
        }: &DiskConfig,
    ) -> Result<Self, DiskError> {
        // O_NONBLOCK keeps a FIFO from hanging the open. O_EXCL refuses a mounted block device.
        let flags = libc::O_NONBLOCK | if *read_only { 0 } else { libc::O_EXCL };
        let opened = File::options()
            .read(true)
            .write(!read_only)
            .custom_flags(flags)
            .open(path);
        let mut file = opened.map_err(|error| match error.kind() {
            ErrorKind::NotFound => DiskError::Missing,
            ErrorKind::ResourceBusy => DiskError::InUse,
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem if !read_only => {
                DiskError::NotWritable(error)
            }
            _ => error.into(),
        })?;
        let kind = file.metadata()?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            return Err(DiskError::Kind);
        }
        if kind.is_block_device() && output_file::is_backed_by_log(&file.metadata()?) {
            return Err(DiskError::InUseAs(Use::Log));
        }
        if !file_lock::lock_whole(&file, *read_only)? {
            return Err(match file_lock::other_use(&file, None)? {
                None | Some(Use::Disk) => DiskError::InUse,
                Some(purpose) => DiskError::InUseAs(purpose),
            });
        }
        let len = file.seek(SeekFrom::End(0))?;
        let mut head = [0; 128];
        if file.read_at(&mut head, 0)? == 0 {
            return Err(DiskError::Empty);
        }
        if let Some(&(.., format)) = FORMATS
            .iter()
            .find(|(at, magic, _)| head[*at..].starts_with(magic))
        {
            return Err(DiskError::Format {
                format,
                path: path.clone(),
            });
        }
        // Either way O_NONBLOCK goes. Updating the access time could wait for a journal, but only
        // the owner may turn it off.
        fcntl_setfl(&file, OFlags::NOATIME)
            .or_else(|_| fcntl_setfl(&file, OFlags::empty()))
            .map_err(io::Error::from)?;
        let in_memory =
            kind.is_file() && fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        Ok(Self {
            file,
            len,
            read_only: *read_only,
            in_memory,
            flush_failed: AtomicBool::new(false),
        })
    }

    /// Moves up to `limit` bytes between the guest and the host's page cache, or fails where
    /// that would mean waiting for a device.
    pub fn transfer_now(
        &self,
        write: bool,
        offset: u64,
        buffers: &mut Buffers,
        limit: usize,
    ) -> io::Result<usize> {
        let flags = if self.in_memory { 0 } else { libc::RWF_NOWAIT };
        self.transfer(write, offset, buffers, limit, flags)
    }

    /// Writes some of the guest's first `limit` bytes, however long it takes.
    pub fn write_from(&self, offset: u64, from: &mut Buffers, limit: usize) -> io::Result<usize> {
        loop {
            match self.transfer(true, offset, from, limit, 0) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    fn transfer(
        &self,
        write: bool,
        offset: u64,
        buffers: &mut Buffers,
        limit: usize,
        flags: i32,
    ) -> io::Result<usize> {
        let call = if write {
            libc::SYS_pwritev2
        } else {
            libc::SYS_preadv2
        };
        buffers.transfer(limit, |spans, count| {
            // SAFETY: `transfer` lends an array of `count` spans, all valid for either direction.
            let result = unsafe {
                libc::syscall(call, self.file.as_raw_fd(), spans, count, offset, 0, flags)
            };
            result.try_into().unwrap_or(-1)
        })
    }

    /// Reads, however long it takes. What a last, partial sector lacks reads as zeros.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let stored = usize::try_from(self.len.saturating_sub(offset)).unwrap_or(usize::MAX);
        let (bytes, padding) = bytes.split_at_mut(stored.min(bytes.len()));
        padding.fill(0);
        self.file.read_exact_at(bytes, offset)?;
        // The guest may have written there since.
        if !padding.is_empty() {
            self.file.read_at(padding, offset + bytes.len() as u64)?;
        }
        Ok(())
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    /// Linux reports a failed write-back once, and forgets the data. A later flush would succeed,
    /// and vouch for writes that are lost (virtio 1.2, 5.2.6.2).
    pub fn flush(&self) -> io::Result<()> {
        if self.flush_failed.load(Ordering::Relaxed) {
            return Err(io::Error::other(
                "an earlier flush failed, so writes may be lost; end the VM, and check the disk",
            ));
        }
        let result = self.file.sync_data();
        result.inspect_err(|_| self.flush_failed.store(true, Ordering::Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use tempfile::NamedTempFile;

    use super::*;

    impl Disk {
        /// One sector.
        pub fn scratch() -> (NamedTempFile, Self) {
            let file = NamedTempFile::new().unwrap();
            file.as_file().set_len(512).unwrap();
            let option = DiskConfig {
                path: file.path().into(),
                ..DiskConfig::default()
            };
            (file, Self::open(&option).unwrap())
        }
    }

    #[test]
    fn no_flush_succeeds_after_one_has_failed() {
        let (_file, mut disk) = Disk::scratch();
        disk.flush().unwrap();
        let sound = std::mem::replace(&mut disk.file, File::open("/dev/null").unwrap());
        disk.flush().unwrap_err();
        disk.file = sound;
        assert!(disk.flush().unwrap_err().to_string().contains("earlier"));
    }
}
