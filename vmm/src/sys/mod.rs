//! The host's operating system: files, sockets, signals, threads, the terminal and the sandbox.

pub mod file_lock;
pub mod host_memory;
pub mod log;
pub mod new_file;
pub mod output;
pub mod output_file;
pub mod progress;
pub mod sandbox;
pub mod signals;
pub mod socket;
pub mod sync;
pub mod terminal;
pub mod termination;
pub mod timer;
pub mod units;
mod unlink_helper;
pub mod watch;

use rustix::process::{Resource, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

/// Linux's number for `riscv_flush_icache`, which the libc crate lacks.
const SYS_RISCV_FLUSH_ICACHE: libc::c_long = 259;

/// Has every host CPU that runs one of our threads, in the guest or not, see our stores to code.
pub fn flush_icache() {
    if cfg!(target_arch = "riscv64") {
        // SAFETY: the call touches no memory. It ignores the range, and cannot fail with no flags.
        unsafe { libc::syscall(SYS_RISCV_FLUSH_ICACHE, 0_usize, 0_usize, 0_usize) };
    }
}

/// Fills as much of `bytes` as the host's generator yields at once, and returns how much.
pub fn fill_random(bytes: &mut [u8]) -> usize {
    getrandom(bytes, GetRandomFlags::NONBLOCK).unwrap_or(0)
}

/// Each vCPU takes a descriptor, two during a reboot, and more for its counters and its lease.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    // If it fails, the old limit stands.
    let _ = setrlimit(Resource::Nofile, limit);
}

/// A length or an offset as an index. One that does not fit is past the end of any slice.
pub fn index(bytes: u64) -> usize {
    bytes.try_into().unwrap_or(usize::MAX)
}

/// The result of a libc call that reports failure as a negative number.
pub fn check(result: impl Into<i64>) -> std::io::Result<()> {
    match result.into() {
        ..0 => Err(std::io::Error::last_os_error()),
        _ => Ok(()),
    }
}
