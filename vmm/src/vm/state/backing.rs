//! The snapshot file behind a restored VM's RAM.
//!
//! The mapping is private, so the guest never changes the file, and the file can be renamed,
//! replaced or deleted. But a write to it would show in the guest, and truncating it would take away
//! even the pages that the guest has since written. So we hold a lease, which makes the kernel keep
//! any writer waiting until we have copied RAM out.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use event_manager::MutEventSubscriber;
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::signal::create_sigset;

use super::blame;
use crate::devices::watch;
use crate::layout::RAM_BASE;
use crate::options::RunOptions;
use crate::progress::Meter;
use crate::snapshot::pages::{Pages, index};
use crate::snapshot::{self, RAM_OFFSET, Snapshot, State};
use crate::vm::Error;
use crate::vm::machine::Machine;
use crate::vm::ram::Ram;
use crate::vm::reports::Report;

/// A snapshot that is about to be restored.
pub struct Origin {
    pub(super) path: PathBuf,
    snapshot: Snapshot,
    lease: Option<OwnedFd>,
    /// A slip of this user's could change the file under us, so RAM cannot stay mapped from it.
    pub(super) is_exposed: bool,
}

pub struct Backing {
    file: Arc<File>,
    /// Becomes readable when somebody wants to write the file.
    lease: Option<OwnedFd>,
}

impl Origin {
    /// Also returns the options of its VM. Call it before any thread starts.
    pub fn open(path: &Path, given: &RunOptions) -> Result<(Self, RunOptions), Error> {
        let open = || {
            let snapshot = Snapshot::open(path)?;
            let lease = take_lease(&snapshot.file).ok();
            let is_exposed = lease.is_none() && may_write(&snapshot.file.metadata()?);
            // Copying RAM out will need it, when the sandbox would keep it from us.
            Pages::page_map();
            if given.verify {
                let mut meter = Meter::new("verifying");
                snapshot.verify(&mut |done, total| {
                    meter.show(done, total);
                    Ok(())
                })?;
            }
            let options = snapshot.state.shape.options(given)?;
            let origin = Self {
                path: path.into(),
                snapshot,
                lease,
                is_exposed,
            };
            Ok::<_, snapshot::Error>((origin, options))
        };
        blame(path, open().map_err(Error::from))
    }

    /// Puts the file behind RAM that is still untouched. Holes stay anonymous, mostly: reading one
    /// would fill the page cache, or on tmpfs the file, with zeros.
    pub(super) fn map(self, ram: &Ram) -> Result<(State, Backing), snapshot::Error> {
        let Snapshot {
            file,
            state,
            extents,
            ..
        } = self.snapshot;
        for extent in extents {
            // SAFETY: extents lie within RAM, which is accessed only as guest memory.
            let mapped = unsafe {
                libc::mmap(
                    ram.host_address().add(index(extent.start)).cast(),
                    index(extent.end - extent.start),
                    libc::PROT_READ | libc::PROT_WRITE,
                    libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE,
                    file.as_raw_fd(),
                    (RAM_OFFSET + extent.start).cast_signed(),
                )
            };
            if mapped == libc::MAP_FAILED {
                return Err(io::Error::last_os_error().into());
            }
        }
        let (file, lease) = (Arc::new(file), self.lease);
        Ok((state, Backing { file, lease }))
    }
}

/// Only the owner gets one, and only while nobody has the file open for writing.
fn take_lease(file: &File) -> io::Result<OwnedFd> {
    let set = create_sigset(&[libc::SIGIO])?;
    // SAFETY: the set is initialised, no other pointer is passed, and the descriptor is new.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
        if libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) == 0
            && let fd @ 0.. = libc::signalfd(-1, &raw const set, libc::SFD_CLOEXEC)
        {
            return Ok(OwnedFd::from_raw_fd(fd));
        }
    }
    Err(io::Error::last_os_error())
}

impl Backing {
    pub(super) fn file(&self) -> Arc<File> {
        self.file.clone()
    }
}

/// Errs towards yes: it does not ask which groups we are in.
fn may_write(file: &Metadata) -> bool {
    // SAFETY: geteuid cannot fail and touches no memory.
    match unsafe { libc::geteuid() } {
        0 => true,
        user if user == file.uid() => file.mode() & 0o200 != 0,
        _ => file.mode() & 0o022 != 0,
    }
}

impl Machine<'_> {
    /// What the main loop must run to hear of a writer.
    pub fn lease_subscriber(&self) -> Option<Box<dyn MutEventSubscriber>> {
        let lease = self.backing.as_ref()?.lease.as_ref()?;
        let reports = self.shared.reports().clone();
        Some(watch(lease.as_raw_fd(), move || {
            reports.send(Report::SnapshotWanted)
        }))
    }

    /// Makes all of RAM anonymous, and gives up the lease. The guest sees only a pause.
    pub fn let_go_of_file(&mut self) -> Result<(), Error> {
        if self.backing.is_none() {
            return Ok(());
        }
        let was_running = self.paused_at.is_none();
        self.pause()?;
        let copied = self.copy_out();
        copied.map_err(|error| Error::Host("copy guest memory out of its snapshot", error))?;
        if let Some(backing) = self.backing.take() {
            // SAFETY: no pointer is passed.
            unsafe { libc::fcntl(backing.file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
        }
        if was_running { self.resume() } else { Ok(()) }
    }

    fn copy_out(&self) -> io::Result<()> {
        let ram = &self.shared.ram;
        let copy = Ram::new(ram.bytes)?;
        self.pages()
            .for_each_run(&mut |_, _| Ok(()), |offset, run| {
                let address = GuestAddress(RAM_BASE + offset);
                (copy.memory.write_slice(run, address)).map_err(io::Error::other)
            })?;
        let (length, flags) = (index(ram.bytes), libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        // SAFETY: RAM stays mapped and holds the same bytes. The copy is not used again.
        let moved = unsafe {
            let (from, to) = (copy.host_address().cast(), ram.host_address());
            libc::mremap(from, length, length, flags, to)
        };
        match moved {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
