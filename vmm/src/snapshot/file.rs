//! The file: a header in its first page, then RAM with holes for its zeros, then the state as JSON.

use std::fs::File;
use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash64;

use super::{Error, State};
use crate::arch::layout::PAGE_SIZE;
use crate::memory::pages::{self, PAGE, Pages, RAM_OFFSET};
use crate::sys::index;
use crate::sys::progress::Progress;

pub const VERSION: u64 = 1;

/// The line ends show a copy that was treated as text.
const MAGIC: &[u8; 16] = b"HARTBREAKSNAP\r\n\0";
/// After the magic: the version, the lengths of RAM and of the state, and the state's checksum.
type Header = [u64; 4];
/// Room for KVM's 1,024 harts, with vector registers.
const MAX_STATE: u64 = 32 << 20;
/// Each costs a restore one `mmap`.
const MAX_EXTENTS: usize = 32;

/// The JSON.
#[derive(Serialize, Deserialize)]
struct Contents {
    /// RAM is zero outside these.
    extents: Vec<Range<u64>>,
    memory_checksum: u64,
    #[serde(rename = "vm")]
    state: State,
}

/// An open file, whose length and state have been checked.
pub struct Snapshot {
    pub file: File,
    pub state: State,
    /// Ascending ranges of whole pages within RAM, which is zero elsewhere.
    pub extents: Vec<Range<u64>>,
    memory_checksum: u64,
}

/// Writes a paused VM to an empty file, and returns how many bytes of RAM that took.
pub fn write(file: &File, state: State, ram: &Pages, progress: Progress) -> io::Result<u64> {
    let (mut extents, mut checksum, mut stored) = (Vec::new(), XxHash64::default(), 0);
    ram.for_each_run(progress, |offset, run| {
        pages::join(&mut extents, offset..offset + run.len() as u64, 0);
        add_to(&mut checksum, offset, run);
        stored += run.len() as u64;
        file.write_all_at(run, RAM_OFFSET + offset)
    })?;
    let mut gap = PAGE_SIZE;
    while extents.len() > MAX_EXTENTS {
        (extents, gap) = (pages::joined(extents, gap), gap * 2);
    }
    let contents = Contents {
        extents,
        memory_checksum: checksum.finish(),
        state,
    };
    seal(file, ram.bytes(), &serde_json::to_vec(&contents)?).map(|()| stored)
}

/// Writes the JSON, and the header last: a file that was cut short has none.
pub(super) fn seal(file: &File, memory: u64, json: &[u8]) -> io::Result<()> {
    let length = json.len() as u64;
    if length > MAX_STATE {
        return Err(io::Error::other(
            "the VM has more state than a snapshot holds",
        ));
    }
    file.write_all_at(json, RAM_OFFSET + memory)?;
    let header: Header = [VERSION, memory, length, XxHash64::oneshot(0, json)];
    let header = header.map(u64::to_le_bytes);
    file.write_all_at(&[MAGIC, header.as_flattened()].concat(), 0)
}

/// The checksum of RAM takes in each page that is not zero, after its offset.
fn add_to(checksum: &mut XxHash64, offset: u64, run: &[u8]) {
    for (offset, page) in (offset..).step_by(PAGE).zip(run.chunks(PAGE)) {
        checksum.write(&offset.to_le_bytes());
        checksum.write(page);
    }
}

impl Snapshot {
    pub fn open(path: &Path) -> Result<Self, Error> {
        // Opening a FIFO would otherwise wait for a writer.
        let file = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path);
        Self::read(file.inspect(crate::sys::file_lock::lock_snapshot)?)
    }

    pub fn read(file: File) -> Result<Self, Error> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(Error::Foreign("not a regular file, and cannot be mapped"));
        }
        let [version, memory, length, checksum] = read_header(&file)?;
        if version != VERSION {
            return Err(Error::Version(version));
        }
        Error::damaged_unless(length <= MAX_STATE, "its state is longer than any VM's")?;
        let (expected, actual) = (memory.saturating_add(RAM_OFFSET + length), metadata.len());
        if expected != actual {
            return Err(Error::Length { expected, actual });
        }
        let mut json = vec![0; index(length)];
        file.read_exact_at(&mut json, RAM_OFFSET + memory)?;
        Error::damaged_unless(
            XxHash64::oneshot(0, &json) == checksum,
            "its state does not match its checksum",
        )?;
        let malformed = |error: String| format!("its state is malformed ({error:.200})");
        let contents: Contents = serde_json::from_slice(&json)
            .map_err(|error| Error::Damaged(malformed(error.to_string())))?;
        let (state, extents) = (contents.state, contents.extents);
        state.check()?;
        let edges = || extents.iter().flat_map(|extent| [extent.start, extent.end]);
        Error::damaged_unless(
            state.config.memory == memory
                && extents.len() <= MAX_EXTENTS
                && edges().is_sorted_by(|a, b| a < b)
                && edges().all(|edge| edge <= memory && edge.is_multiple_of(PAGE_SIZE)),
            "its map of memory is wrong",
        )?;
        Ok(Self {
            file,
            state,
            extents,
            memory_checksum: contents.memory_checksum,
        })
    }

    /// Reads all of its RAM, and checks it.
    pub fn verify(&self, progress: Progress) -> Result<(), Error> {
        self.read_memory(progress, |_, _| Ok(()))
    }

    /// Shows `visit` each run of pages that are not zero, and then checks what it has shown.
    pub fn read_memory(
        &self,
        progress: Progress,
        mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut checksum = XxHash64::default();
        pages::nonzero_runs(
            &pages::stored(&self.file, self.state.config.memory)?,
            |offset, buffer| self.file.read_exact_at(buffer, RAM_OFFSET + offset),
            progress,
            |offset, run| {
                add_to(&mut checksum, offset, run);
                visit(offset, run)
            },
        )?;
        Error::damaged_unless(
            checksum.finish() == self.memory_checksum,
            "its memory does not match its checksum",
        )
    }
}

fn read_header(file: &File) -> Result<Header, Error> {
    let mut start = [0; MAGIC.len() + size_of::<Header>()];
    let length = file.read_at(&mut start, 0)?;
    let what = match &start[..length] {
        whole if whole.len() == start.len() && whole.starts_with(MAGIC) => {
            let words = start[MAGIC.len()..].as_chunks().0;
            return Ok(std::array::from_fn(|at| u64::from_le_bytes(words[at])));
        }
        [] => "empty",
        [b'H', b'A', b'R', b'T', ..] => "a snapshot that was cut short or copied as text",
        [0x7f, b'E', b'L', b'F', ..] => "an ELF file, like a kernel or a dump",
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            "compressed, and must be decompressed first"
        }
        _ => "not a snapshot, or one that was never finished",
    };
    Err(Error::Foreign(what))
}
