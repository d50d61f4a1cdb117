//! Compressed kernels: gzip, zstd, and either inside an EFI zboot wrapper.

use std::io::{self, ErrorKind};

use flate2::bufread::GzDecoder;
use ruzstd::decoding::StreamingDecoder;

use super::Problem;
use super::source::{Source, read_limited};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// `zstd -22`, which Linux's build uses, declares a window of 128 MiB.
const ZSTD_WINDOW: u64 = 128 << 20;
/// Formats that Linux's build can also produce.
const OTHERS: [(&[u8], &str); 6] = [
    (b"\xfd7zXZ\0", "xz"),
    (b"BZh", "bzip2"),
    (b"\x02\x21\x4c\x18", "lz4"),
    (b"\x04\x22\x4d\x18", "lz4"),
    (b"\x5d\0\0", "lzma"),
    (b"\x89LZO", "lzop"),
];

/// Where a file keeps its compressed kernel.
pub struct Packing {
    offset: u64,
    len: u64,
    decode: fn(&[u8], &mut Vec<u8>) -> Result<(), Problem>,
}

impl Packing {
    pub fn detect(source: &Source) -> Result<Option<Self>, Problem> {
        let head = source.head()?;
        // Linux's drivers/firmware/efi/libstub/zboot-header.S.
        let zboot = head.starts_with(b"MZ\0\0zimg");
        let (offset, len) = if zboot {
            let fields = source.read(8, 8)?;
            let field = |at: usize| u32::from_le_bytes(fields.as_chunks().0[at]).into();
            (field(0), field(1))
        } else {
            (0, source.len())
        };
        source.require(offset, len)?;
        let magic = source.read(offset, len.min(8))?;
        if let Some((_, name)) = OTHERS.iter().find(|(other, _)| magic.starts_with(other)) {
            Err(Problem::Compression((*name).into()))
        } else if magic.starts_with(GZIP) {
            // zboot counts the last field of gzip's trailer as its own, in some versions.
            Ok(Some(Self {
                offset,
                len: source.len() - offset,
                decode: gzip,
            }))
        } else if magic.starts_with(ZSTD) {
            Ok(Some(Self {
                offset,
                len,
                decode: zstd,
            }))
        } else if zboot {
            Err(Problem::Compression("an unknown method".into()))
        } else {
            Ok(None)
        }
    }
}

/// The decompressed kernel, or `None` if it is not compressed.
pub fn unpack(source: &Source) -> Result<Option<Source>, Problem> {
    let Some(Packing {
        offset,
        len,
        decode,
    }) = Packing::detect(source)?
    else {
        return Ok(None);
    };
    let mut bytes = Vec::new();
    match decode(&source.read(offset, len)?, &mut bytes) {
        Ok(()) => Ok(Some(source.replaced(bytes))),
        Err(Problem::Io(error)) if error.kind() != ErrorKind::OutOfMemory => {
            Err(Problem::Damaged(error.to_string()))
        }
        Err(problem) => Err(problem),
    }
}

// Both formats allow several frames in a row. What follows them is a length or a signature.

fn gzip(mut input: &[u8], output: &mut Vec<u8>) -> Result<(), Problem> {
    while input.starts_with(GZIP) {
        read_limited(GzDecoder::new(&mut input), output)?;
    }
    Ok(())
}

fn zstd(mut input: &[u8], output: &mut Vec<u8>) -> Result<(), Problem> {
    // Linux appends the length, whose four bytes could look like the magic.
    while input.len() > ZSTD.len() && input.starts_with(ZSTD) {
        let mut frame = StreamingDecoder::new_with_max_window_size(&mut input, ZSTD_WINDOW)
            .map_err(io::Error::other)?;
        read_limited(&mut frame, output)?;
        let stated = frame.decoder.get_checksum_from_data();
        if stated.is_some() && stated != frame.decoder.get_calculated_checksum() {
            return Err(Problem::Damaged("wrong checksum".into()));
        }
    }
    Ok(())
}
