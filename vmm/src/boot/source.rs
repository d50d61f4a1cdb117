//! The bytes of a kernel or an initrd, wherever they are.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, ReadVolatile};

use super::{Error, Problem};
use crate::sys::sync::lock;
use crate::sys::{file_lock, index};

/// The most that we hold in memory of a decompressed kernel, or of a file that is a pipe.
/// Unit tests, which run unoptimised, get there sooner.
pub const LIMIT: u64 = if cfg!(test) { 4 << 20 } else { 512 << 20 };

pub struct Source {
    name: String,
    content: Content,
}

enum Content {
    /// Read straight into guest memory at each boot.
    File {
        file: File,
        version: Mutex<Version>,
    },
    Bytes(Cow<'static, [u8]>),
}

/// What changes when a file is rewritten in place.
#[derive(PartialEq)]
struct Version {
    len: u64,
    modified: SystemTime,
}

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self {
            len: metadata.len(),
            modified: metadata.modified()?,
        })
    }
}

/// Appends all that `reader` yields, up to a total of [`LIMIT`].
pub fn read_limited(reader: impl Read, bytes: &mut Vec<u8>) -> Result<(), Problem> {
    reader
        .take(LIMIT + 1 - bytes.len() as u64)
        .read_to_end(bytes)?;
    if bytes.len() as u64 > LIMIT {
        Err(Problem::TooLarge)
    } else {
        Ok(())
    }
}

impl Source {
    pub fn open(role: &str, path: &Path) -> Result<Self, Error> {
        let name = format!("{role} {path:?}");
        let open = || {
            let file = File::open(path).inspect(file_lock::lock_input)?;
            let metadata = file.metadata()?;
            // A file in /proc says that it is empty. One that really is may yet be written.
            let mut bytes = Vec::new();
            if !metadata.is_file() || metadata.len() == 0 {
                read_limited(&file, &mut bytes)?;
            }
            if metadata.is_file() && bytes.is_empty() {
                let version = Version::of(&file)?.into();
                return Ok(Content::File { file, version });
            }
            Ok(Content::Bytes(bytes.into()))
        };
        match open() {
            Ok(content) => Ok(Self { name, content }),
            Err(problem) => Err(Error::File { name, problem }),
        }
    }

    pub fn from_bytes(name: String, bytes: Cow<'static, [u8]>) -> Self {
        Self {
            name,
            content: Content::Bytes(bytes),
        }
    }

    /// Other content under the same name.
    pub fn replaced(&self, bytes: Vec<u8>) -> Self {
        Self::from_bytes(self.name.clone(), bytes.into())
    }

    /// Puts this file's name to whatever goes wrong in `work`.
    pub fn with_context<T>(&self, work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Error> {
        work().map_err(|problem| Error::File {
            name: self.name.clone(),
            problem,
        })
    }

    pub fn file(&self) -> Option<&File> {
        match &self.content {
            Content::File { file, .. } => Some(file),
            Content::Bytes(_) => None,
        }
    }

    /// Takes the file as it now is.
    pub fn refresh(&self) -> Result<(), Error> {
        if let Content::File { file, version } = &self.content {
            *lock(version) = self.with_context(|| Ok(Version::of(file)?))?;
        }
        Ok(())
    }

    /// Whether the file has changed since it was opened or refreshed.
    pub fn is_rewritten(&self) -> bool {
        match &self.content {
            Content::File { file, version } => {
                !Version::of(file).is_ok_and(|now| now == *lock(version))
            }
            Content::Bytes(_) => false,
        }
    }

    pub fn len(&self) -> u64 {
        match &self.content {
            Content::File { version, .. } => lock(version).len,
            Content::Bytes(bytes) => bytes.len() as u64,
        }
    }

    /// Fails unless the file holds `len` bytes at `offset`.
    pub fn require(&self, offset: u64, len: u64) -> Result<(), Problem> {
        let (expected, actual) = (offset.saturating_add(len), self.len());
        if expected > actual {
            Err(Problem::Truncated { expected, actual })
        } else {
            Ok(())
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> Result<Cow<'_, [u8]>, Problem> {
        self.require(offset, len)?;
        match &self.content {
            Content::File { .. } if len > LIMIT => Err(Problem::TooLarge),
            Content::File { file, .. } => {
                let mut bytes = vec![0; index(len)];
                file.read_exact_at(&mut bytes, offset)?;
                Ok(bytes.into())
            }
            Content::Bytes(bytes) => Ok(bytes[index(offset)..][..index(len)].into()),
        }
    }

    /// The first page, where every format has its headers.
    pub fn head(&self) -> Result<Cow<'_, [u8]>, Problem> {
        self.read(0, self.len().min(4096))
    }

    pub fn copy_to(
        &self,
        memory: &GuestMemoryMmap,
        address: u64,
        offset: u64,
        len: u64,
    ) -> Result<(), Error> {
        let address = GuestAddress(address);
        match &self.content {
            _ if len == 0 => Ok(()),
            Content::File { file, .. } => {
                let mut target = memory.get_slice(address, index(len))?;
                self.with_context(|| {
                    let mut file = file;
                    file.seek(SeekFrom::Start(offset))?;
                    Ok(file
                        .read_exact_volatile(&mut target)
                        .map_err(io::Error::other)?)
                })
            }
            Content::Bytes(_) => {
                Ok(memory.write_slice(&self.with_context(|| self.read(offset, len))?, address)?)
            }
        }
    }
}
