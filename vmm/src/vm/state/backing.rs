//! The snapshot file behind a restored VM's RAM.
//!
//! The mapping is private, so the guest never changes the file, and the file can be renamed,
//! replaced or deleted. But a write to it would show in the guest, and truncating it would take away
//! even the pages that the guest has since written. So we hold leases, which make the kernel keep
//! any writer waiting until we have copied RAM out. Where none can be had, RAM is read at once.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use libc::{c_int, c_void, siginfo_t};
use vm_memory::{Bytes, GuestAddress};
use vmm_sys_util::signal::register_signal_handler;

use super::blame;
use super::lease::{self, Lease};
use crate::devices::WriteCheck;
use crate::layout::RAM_BASE;
use crate::options::RunOptions;
use crate::progress::Meter;
use crate::snapshot::pages::{Pages, index};
use crate::snapshot::{self, RAM_OFFSET, Snapshot, State};
use crate::vm::Error;
use crate::vm::machine::{Machine, lift_descriptor_limit};
use crate::vm::ram::Ram;

/// For the handler of SIGBUS: where RAM is mapped, and the line that tells of its loss.
static MAPPING: OnceLock<(Range<usize>, String)> = OnceLock::new();

/// A snapshot that is about to be restored.
pub struct Origin {
    pub(super) path: PathBuf,
    snapshot: Snapshot,
    leases: Option<Arc<Leases>>,
}

pub struct Backing {
    path: PathBuf,
    file: Arc<File>,
    leases: Arc<Leases>,
}

/// One for each thread that must hear of a writer.
struct Leases {
    main: Lease,
    harts: Vec<Lease>,
}

impl Leases {
    fn complete(main: Lease, path: &Path, snapshot: &Snapshot) -> Option<Self> {
        let count = snapshot.state.harts.len();
        if count > 1 {
            lift_descriptor_limit();
        }
        let harts: Vec<_> = (0..count)
            .map(|_| Lease::take(path))
            .collect::<Option<_>>()?;
        // The path may have come to mean another file.
        let covers = |lease: &Lease| lease.covers(&snapshot.file);
        (covers(&main) && harts.iter().all(covers)).then_some(Self { main, harts })
    }
}

impl Origin {
    /// Also returns the options of its VM. Call it before any thread starts.
    pub fn open(path: &Path, given: &RunOptions) -> Result<(Self, RunOptions), Error> {
        let open = || {
            // Before the state is read, which must belong with the memory.
            let main = Lease::take(path);
            let snapshot = Snapshot::open(path)?;
            let leases = main.and_then(|main| Leases::complete(main, path, &snapshot));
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
                leases: leases.map(Arc::new),
            };
            Ok::<_, snapshot::Error>((origin, options))
        };
        blame(path, open().map_err(Error::from))
    }

    /// Puts the file behind RAM that is still untouched. Holes stay anonymous, mostly: reading one
    /// would fill the page cache, or on tmpfs the file, with zeros.
    pub(super) fn map(self, ram: &Ram) -> Result<(State, Option<Backing>), snapshot::Error> {
        let Some(leases) = self.leases else {
            // The checksum shows a writer that has been at work meanwhile.
            let store = |offset, run: &[u8]| store(ram, offset, run);
            self.snapshot.read_memory(&mut |_, _| Ok(()), store)?;
            return Ok((self.snapshot.state, None));
        };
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
        let (path, file) = (self.path, Arc::new(file));
        Ok((state, Some(Backing { path, file, leases })))
    }
}

fn store(ram: &Ram, offset: u64, run: &[u8]) -> io::Result<()> {
    let address = GuestAddress(RAM_BASE + offset);
    (ram.memory.write_slice(run, address)).map_err(io::Error::other)
}

impl Backing {
    pub(super) fn file(&self) -> Arc<File> {
        self.file.clone()
    }

    fn loss(&self) -> Error {
        let cause = format!(
            "the guest's memory is lost: its snapshot {:?} became unreadable, or was written \
             while this VM was stopped for longer than /proc/sys/fs/lease-break-time; replace a \
             snapshot in use with mv or `hartbreak snapshot --force`",
            self.path
        );
        Error::Host("go on", io::Error::other(cause))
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
            crate::devices::restore_terminal();
            libc::_exit(1);
        }
        libc::signal(signal, libc::SIG_DFL);
    }
}

impl Machine<'_> {
    /// From now on, a writer of the file stops the harts and the disks, and wakes the main loop.
    pub(super) fn watch_file(&mut self, backing: Backing) -> Result<(), Error> {
        let (shared, leases) = (&self.shared, backing.leases.clone());
        let start = shared.ram.host_address().addr();
        let line = format!("hartbreak: {}\n", backing.loss());
        MAPPING.get_or_init(|| (start..start + index(shared.ram.bytes), line));
        let attach = || {
            register_signal_handler(libc::SIGBUS, on_bus_error)?;
            lease::catch_writers(shared.reports().as_raw_fd())?;
            leases.main.attach()?;
            let leases = leases.clone();
            let attached = shared.on_all(move |hart| leases.harts[hart.index].attach());
            attached.into_iter().collect::<io::Result<()>>()
        };
        attach().map_err(|error| Error::Host("watch the snapshot for writers", error))?;
        // A write from guest memory could wait in the kernel until the file has changed.
        let check: WriteCheck = Arc::new(move || leases.main.is_unchallenged());
        shared.devices.check_writes(Some(&check));
        self.backing = Some(backing);
        Ok(())
    }

    /// Makes all of RAM anonymous, and gives up the leases. The guest sees only a pause. If a writer
    /// has got in first, this fails, and no hart runs again.
    pub fn let_go_of_file(&mut self) -> Result<(), Error> {
        self.let_go_of_file_after(Self::copy_out)
    }

    /// The same, where `copy_out` makes anonymous whatever part of RAM is not yet.
    pub(super) fn let_go_of_file_after(
        &mut self,
        copy_out: fn(&Self) -> io::Result<()>,
    ) -> Result<(), Error> {
        let was_running = self.paused_at.is_none();
        self.pause()?;
        if let Some(backing) = &self.backing {
            // Only releasing a lease tells whether it has lasted. The last covers the copy.
            if !backing.leases.harts.iter().all(Lease::release) {
                return Err(backing.loss());
            }
            let copied = copy_out(self);
            if !backing.leases.main.release() {
                return Err(backing.loss());
            }
            copied.map_err(|error| Error::Host("copy guest memory out of its snapshot", error))?;
        }
        self.backing = None;
        self.shared.devices.check_writes(None);
        lease::clear_wanted();
        if was_running { self.resume() } else { Ok(()) }
    }

    fn copy_out(&self) -> io::Result<()> {
        let ram = &self.shared.ram;
        let copy = Ram::new(ram.bytes)?;
        self.pages()
            .for_each_run(&mut |_, _| Ok(()), |offset, run| store(&copy, offset, run))?;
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
