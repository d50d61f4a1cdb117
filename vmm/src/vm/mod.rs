//! A running VM.
//!
//! Each hart has a thread ([`hart`]). The main thread runs the event loop ([`control`]), which
//! serves the control socket and the devices, and decides what becomes of the [`machine`]. They
//! meet in [`shared`]. A reboot keeps all of that, and replaces KVM's part ([`instance`]).

mod bridge;
mod check;
mod control;
mod debug;
mod hart;
mod instance;
mod kvm;
mod machine;
mod ram;
mod reports;
mod sandbox;
mod shared;
mod state;
mod stopwatch;
mod trace;

use std::io;
use std::path::PathBuf;

pub use bridge::manage as manage_bridge;
pub use check::check;

use crate::boot::{self, Boot, Initrd, Kernel};
use crate::cli::new_file::WholeOutput;
use crate::options::{Ending, RunOptions};
use crate::{devices, output_file, qmp};
use machine::Machine;

static BUILT_IN_GUEST: &[u8] = include_bytes!(env!("HARTBREAK_GUEST"));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Kvm(#[from] kvm::Error),
    #[error(transparent)]
    Boot(#[from] boot::Error),
    #[error(transparent)]
    Device(#[from] devices::Error),
    #[error(transparent)]
    Socket(#[from] qmp::BindError),
    #[error("too many vCPUs: --cpus is {asked}, and KVM allows at most {most}")]
    TooManyHarts { asked: usize, most: usize },
    #[error("cannot reserve {mib} MiB of guest memory: {1}; lower --memory", mib = .0 >> 20)]
    Memory(u64, io::Error),
    #[error(transparent)]
    Write(#[from] output_file::Error),
    #[error("the guest powered off, but some of its output was lost")]
    OutputLost,
    #[error("cannot restore {0:?}: {1}")]
    Restore(PathBuf, crate::snapshot::Error),
    #[error(transparent)]
    Saved(#[from] crate::snapshot::Error),
    #[error(
        "the guest may be using KVM's own PMU, which only the bridge lets us see; run \
         `hartbreak bridge install` as root, and start the VM again"
    )]
    KvmPmu,
    #[error(
        "hart {0} is using a counter of KVM's own PMU, which cannot be saved; try again when the guest's perf has ended"
    )]
    CounterInUse(usize),
    #[error("cannot enter the sandbox: {0}; it needs a kernel with seccomp, or --no-sandbox")]
    Sandbox(io::Error),
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
}

/// Runs a VM until it ends.
pub fn run(options: &RunOptions) -> Result<Ending, Error> {
    // glibc would raise this limit when a snapshot's buffers are freed, and put the next ones in
    // the heap, whose pages then stay resident for the few small blocks that land among them.
    // SAFETY: it takes no pointer.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 64 << 10);
    }
    let open = |path| state::Origin::open(path, options);
    let (origin, restored) = options.restore.as_deref().map(open).transpose()?.unzip();
    let options = restored.as_ref().unwrap_or(options);
    let boot = Boot {
        kernel: options
            .kernel
            .as_deref()
            .map_or_else(|| Ok(Kernel::built_in(BUILT_IN_GUEST)), Kernel::open)?,
        initrd: options.initrd.as_deref().map(Initrd::open).transpose()?,
        cmdline: options.cmdline.clone(),
    };
    let socket = options.qmp.as_deref().map(qmp::Socket::bind).transpose()?;
    let gdb = options.gdb.as_deref().map(qmp::Socket::bind).transpose()?;
    let (machine, vcpus, dtb) = Machine::new(options, boot)?;
    if let Some(path) = &options.dump_dtb {
        WholeOutput::prepare(path)?.write(&dtb)?;
        return Ok(Ending::Quit);
    }
    control::run(machine, vcpus, origin, socket, gdb)
}
