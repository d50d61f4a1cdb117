//! What a VM is made of, as plain data. The command line and snapshots both produce it.

mod disk;
mod net;

use std::num::NonZeroUsize;
use std::path::PathBuf;

pub use self::disk::DiskConfig;
pub use self::net::NetConfig;
use vsbi::abi::sse::{EventId, STANDARD_EVENTS};

#[derive(Clone, Debug)]
pub struct VmConfig {
    /// Without one, the guest is the built-in one, unless `kernel_unknown` is set.
    pub kernel: Option<PathBuf>,
    /// The guest comes from a snapshot, and its kernel is not at hand.
    pub kernel_unknown: bool,
    pub initrd: Option<PathBuf>,
    pub cmdline: String,
    pub cpus: NonZeroUsize,
    /// In bytes.
    pub memory: u64,
    pub devices: DeviceConfig,
    pub on_reset: OnReset,
    /// The extensions to hide, in lower case.
    pub disable_ext: Vec<String>,
    /// Events beyond the standard ones.
    pub sse_events: Vec<EventId>,
    pub nmi_event: EventId,
    pub trace: Option<PathBuf>,
    /// The snapshot to go on from, and whether to check all of its memory first.
    pub restore: Option<PathBuf>,
    pub verify: bool,
    pub qmp: Option<PathBuf>,
    pub gdb: Option<PathBuf>,
    pub paused: bool,
    pub sandbox: bool,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceConfig {
    pub disk: Vec<DiskConfig>,
    pub net: Vec<NetConfig>,
    /// The console's log. Without one, the console is on the standard streams.
    pub serial: Option<PathBuf>,
}

/// What a reboot by the guest does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnReset {
    Reboot,
    Exit,
    Pause,
}

impl VmConfig {
    pub fn disables(&self, extension: &str) -> bool {
        self.disable_ext.iter().any(|name| name == extension)
    }

    pub fn runs_built_in(&self) -> bool {
        self.kernel.is_none() && !self.kernel_unknown
    }

    /// The SSE events that the guest is offered, in order of their IDs.
    pub fn events(&self) -> Vec<EventId> {
        let further = self.sse_events.iter().chain([&self.nmi_event]).copied();
        let all = STANDARD_EVENTS
            .into_iter()
            .chain(further)
            .filter(|_| !self.disables("sse"));
        let mut events = Vec::from_iter(all);
        events.sort_unstable();
        events.dedup();
        events
    }
}
