//! One of a vCPU's binary statistics (`KVM_GET_STATS_FD`).

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use kvm_bindings::{kvm_stats_desc, kvm_stats_header};

#[derive(Debug)]
pub struct Statistic {
    file: File,
    offset: u64,
}

impl Statistic {
    pub fn find(file: File, name: &str) -> io::Result<Self> {
        let field = |base: u64, offset: usize| {
            read(&file, base + offset as u64).map(|bytes| u64::from(u32::from_ne_bytes(bytes)))
        };
        let first = field(0, offset_of!(kvm_stats_header, desc_offset))?;
        let fixed = size_of::<kvm_stats_desc>() as u64;
        let stride = fixed + field(0, offset_of!(kvm_stats_header, name_size))?;
        let wanted = [name.as_bytes(), b"\0"].concat();
        for index in 0..field(0, offset_of!(kvm_stats_header, num_desc))? {
            let descriptor = first + index * stride;
            if read::<32>(&file, descriptor + fixed)?.starts_with(&wanted) {
                let offset = field(0, offset_of!(kvm_stats_header, data_offset))?
                    + field(descriptor, offset_of!(kvm_stats_desc, offset))?;
                return Ok(Self { file, offset });
            }
        }
        Err(io::Error::other(format!("it has no statistic {name:?}")))
    }

    pub fn get(&self) -> io::Result<u64> {
        read(&self.file, self.offset).map(u64::from_ne_bytes)
    }
}

fn read<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}
