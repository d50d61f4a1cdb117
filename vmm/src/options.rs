//! What `hartbreak run` is told, and how it can end.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use vsbi::abi::sse::{EventId, STANDARD_EVENTS};

use crate::devices::DeviceOptions;
use crate::qmp::schema::EventName;
use crate::{endpoint, units};

#[derive(Clone, Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("control").args(["qmp", "gdb"]).multiple(true))]
pub struct RunOptions {
    /// ELF, Linux Image or flat binary, compressed or not [default: the built-in guest]
    #[arg(long, value_name = "FILE")]
    pub kernel: Option<PathBuf>,
    /// Initial RAM disk
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The guest's command line
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    pub cmdline: String,
    /// Number of harts
    #[arg(long, value_name = "N", default_value = "1", value_parser = hart_count)]
    pub cpus: NonZeroUsize,
    /// Guest memory, like 512M or 2GiB; a bare number is MiB
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = units::parse_memory)]
    pub memory: u64,
    #[command(flatten)]
    pub devices: DeviceOptions,
    /// Listen for QMP clients on this Unix socket
    #[arg(long, value_name = "SOCKET", value_parser = endpoint::parser(endpoint::qmp_listener))]
    pub qmp: Option<PathBuf>,
    /// Listen for gdb on this Unix socket
    #[arg(long, value_name = "SOCKET", value_parser = endpoint::parser(endpoint::gdb_listener))]
    pub gdb: Option<PathBuf>,
    /// Wait for `hartbreak resume` or gdb before the guest's first instruction
    #[arg(long, requires = "control")]
    pub paused: bool,
    /// What a reboot by the guest does
    #[arg(
        long,
        value_name = "ACTION",
        default_value = "reboot",
        ignore_case = true,
        requires_if("pause", "qmp")
    )]
    pub on_reset: OnReset,
    /// Hide an ISA or SBI extension from the guest, like zicboz, pmu or sse; kvm-pmu keeps the PMU alias
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = extension_name)]
    pub disable_ext: Vec<String>,
    /// Offer a further SSE event, by number; bit 15 makes it global
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub sse_event: Vec<EventName>,
    /// The event that inject-nmi raises, by name or number; it is offered too
    #[arg(long, value_name = "ID", default_value = "local-software")]
    pub nmi_event: EventName,
    /// Append every SSE and PMU call, handler entry and completion to this file (- is standard output)
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::output))]
    pub trace: Option<PathBuf>,
    /// Run without seccomp and Landlock, for debugging and like-for-like benchmarks
    #[arg(long)]
    pub no_sandbox: bool,
    /// Write the guest's device tree to this file (- is standard output), and exit
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::device_tree))]
    pub dump_dtb: Option<PathBuf>,
    /// Go on from this snapshot. --kernel, --initrd and --cmdline then say what a reboot starts
    #[arg(
        long,
        value_name = "FILE",
        conflicts_with_all = ["cpus", "memory", "disable_ext", "sse_event", "nmi_event", "dump_dtb"]
    )]
    pub restore: Option<PathBuf>,
    /// Read all of the snapshot's memory first, and check it
    #[arg(long, requires = "restore")]
    pub verify: bool,
    /// The guest comes from a snapshot, and its kernel is not at hand.
    #[arg(skip)]
    pub kernel_unknown: bool,
}

impl RunOptions {
    pub fn disables(&self, extension: &str) -> bool {
        self.disable_ext.iter().any(|name| name == extension)
    }

    pub fn runs_built_in(&self) -> bool {
        self.kernel.is_none() && !self.kernel_unknown
    }

    /// The SSE events that the guest is offered, in order of their IDs.
    pub fn events(&self) -> Vec<EventId> {
        let further = self
            .sse_event
            .iter()
            .chain([&self.nmi_event])
            .map(|name| name.0);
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

fn hart_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "write a whole number, 1 or more")
}

fn extension_name(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(text.trim().to_ascii_lowercase())
}

#[derive(Clone, Copy, Debug, clap::Subcommand)]
pub enum BridgeAction {
    /// Load the bridge into the kernel, until it is removed or the host restarts (as root)
    Install,
    /// Say whether it is installed; the exit status is 0 if it is
    Status,
    /// Take it out again, unless a VM is using it (as root)
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OnReset {
    /// Start the guest again
    Reboot,
    /// End with status 4, so that a kernel panic fails a CI job
    Exit,
    /// Keep the guest as it is, for a look; also if it crashes or reports a failure
    Pause,
}

/// Why a VM ended. Status 1 is for our own errors and 2 for a wrong command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    PowerOff,
    Quit,
    /// The guest powered off, giving a system failure as its reason.
    Failure,
    /// The guest rebooted under `--on-reset exit`.
    Reset,
    /// The guest did something that KVM cannot go on from.
    Crash,
    Signal(u8),
}

impl Ending {
    pub fn status(self) -> u8 {
        match self {
            Self::PowerOff | Self::Quit => 0,
            Self::Failure => 3,
            Self::Reset => 4,
            Self::Crash => 5,
            Self::Signal(number) => 128 + number,
        }
    }
}
