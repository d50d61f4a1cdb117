//! The snapshot file behind a restored VM's RAM.
//!
//! The mapping is private, so the guest never changes the file, and the file can be renamed,
//! replaced or deleted. But a write to it would show in the guest, and truncating it would take away
//! even the pages that the guest has since written. So we hold leases, which make the kernel keep
//! any writer waiting until we have copied RAM out. Where none can be had, RAM is read at once.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use libc::{c_int, c_void, siginfo_t};
use rustix::mm::{MapFlags, mmap};
use vm_memory::GuestAddress;

use super::lease::{self, Lease};
use super::pages::RAM_OFFSET;
use super::ram::{GuestRam, PRIVATE, READ_WRITE};
use crate::sys::{index, raise_descriptor_limit, signals, terminal};

/// For the handler of SIGBUS: where RAM is mapped, and the line that tells of its loss.
static MAPPING: OnceLock<(Range<usize>, String)> = OnceLock::new();

pub struct Backing {
    path: PathBuf,
    pub file: Arc<File>,
    /// One lease for each thread that must hear of a writer: the main thread's, and each vCPU's.
    pub main: Lease,
    pub vcpus: Vec<Lease>,
}

impl Backing {
    /// `None` unless a lease can be had for each vCPU too.
    pub fn lease(main: Lease, path: &Path, file: &File, vcpus: usize) -> Option<Self> {
        raise_descriptor_limit();
        let vcpus: Vec<_> = (0..vcpus)
            .map(|_| Lease::take(path))
            .collect::<Option<_>>()?;
        // The path may have come to mean another file.
        let is_covered = vcpus.iter().chain([&main]).all(|lease| lease.covers(file));
        let (path, file) = (path.into(), Arc::new(file.try_clone().ok()?));
        is_covered.then_some(Self {
            path,
            file,
            main,
            vcpus,
        })
    }

    /// Puts the file behind these ranges of RAM that is still untouched. Holes stay anonymous:
    /// reading one would fill the page cache, or on tmpfs the file, with zeros. From now on, a
    /// writer of the file wakes whoever watches `eventfd`.
    pub fn map(&self, ram: &GuestRam, extents: &[Range<u64>], eventfd: RawFd) -> io::Result<()> {
        for extent in extents {
            let place = ram.slice(
                GuestAddress(ram.base() + extent.start),
                index(extent.end - extent.start),
            );
            let place = place.ok_or(io::ErrorKind::InvalidInput)?.ptr_guard_mut();
            let (flags, offset) = (PRIVATE | MapFlags::FIXED, RAM_OFFSET + extent.start);
            // SAFETY: the place lies within RAM, which is accessed only as guest memory.
            unsafe {
                mmap(
                    place.as_ptr().cast(),
                    place.len(),
                    READ_WRITE,
                    flags,
                    &self.file,
                    offset,
                )
            }?;
        }
        let (start, line) = (
            ram.host_address().addr(),
            format!("hartbreak: {}\n", self.loss()),
        );
        MAPPING.get_or_init(|| (start..start + index(ram.bytes()), line));
        signals::catch(libc::SIGBUS, on_bus_error)?;
        lease::catch_writers(eventfd)?;
        self.main.attach()
    }

    /// Gives up the leases, with `copy_out` making RAM anonymous under the last. It fails if a
    /// writer has got in first, which only releasing a lease can tell.
    pub fn release(&self, copy_out: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let copied = self.vcpus.iter().all(Lease::release).then(copy_out);
        let copied = copied
            .filter(|_| self.main.release())
            .ok_or_else(|| self.loss())?;
        copied.map_err(|error| {
            io::Error::other(format!(
                "cannot copy guest memory out of its snapshot: {error}"
            ))
        })
    }

    fn loss(&self) -> io::Error {
        io::Error::other(format!(
            "cannot go on: the guest's memory is lost: its snapshot {:?} became unreadable, or was \
             written while this VM was stopped for longer than /proc/sys/fs/lease-break-time; \
             replace a snapshot in use with mv or `hartbreak snapshot --force`",
            self.path
        ))
    }
}

/// A thread of ours has touched a page that the file no longer has.
extern "C" fn on_bus_error(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, `write` reads only the line, and every call is
    // async-signal-safe. Any other fault comes again, and then has its usual effect.
    unsafe {
        let address = (*info).si_addr().addr();
        if let Some((_, line)) = MAPPING.get().filter(|(ram, _)| ram.contains(&address)) {
            libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len());
            terminal::restore();
            libc::_exit(1);
        }
        libc::signal(signal, libc::SIG_DFL);
    }
}
