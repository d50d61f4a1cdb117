//! `hartbreak run`

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use super::{Result, endpoint};
use crate::config::{DeviceConfig, DiskConfig, NetConfig, OnReset, VmConfig};
use crate::events::EventName;
use crate::sys::new_file::WholeOutput;
use crate::sys::units;
use crate::{event_loop, machine};

#[derive(Clone, Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("control").args(["qmp", "gdb"]).multiple(true))]
pub struct RunOptions {
    /// ELF, Linux Image or flat binary, compressed or not [default: the built-in guest]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// The guest's command line
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true,
        allow_hyphen_values = true
    )]
    cmdline: String,
    /// Number of harts
    #[arg(long, value_name = "N", default_value = "1", value_parser = hart_count)]
    cpus: NonZeroUsize,
    /// Guest memory, like 512M or 2GiB; a bare number is MiB
    #[arg(long, value_name = "SIZE", default_value = "256M", value_parser = units::parse_memory)]
    memory: u64,
    /// Attach a raw image or a block device; repeat for more (vda, vdb, ...). With --restore, a
    /// further ,unchanged vouches for a block device that is too large to check
    #[arg(long, value_name = "FILE[,ro]")]
    disk: Vec<DiskConfig>,
    /// Attach a network device to an existing tap interface; repeat for more
    #[arg(long, value_name = "tap=NAME[,mac=ADDRESS]")]
    net: Vec<NetConfig>,
    /// Append the console to this file, and leave the terminal alone [default: stdio]
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::output))]
    serial: Option<PathBuf>,
    /// Listen for QMP clients on this Unix socket
    #[arg(long, value_name = "SOCKET", value_parser = endpoint::parser(endpoint::qmp_listener))]
    qmp: Option<PathBuf>,
    /// Listen for gdb on this Unix socket
    #[arg(long, value_name = "SOCKET", value_parser = endpoint::parser(endpoint::gdb_listener))]
    gdb: Option<PathBuf>,
    /// Wait for `hartbreak resume` or gdb before the guest's first instruction
    #[arg(long, requires = "control")]
    paused: bool,
    /// What a reboot by the guest does
    #[arg(
        long,
        value_name = "ACTION",
        default_value = "reboot",
        ignore_case = true,
        requires_if("pause", "qmp"),
 value_parser = on_reset()
    )]
    on_reset: OnReset,
    /// Hide an ISA or SBI extension from the guest, like zicboz, pmu or sse; kvm-pmu keeps the PMU alias
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = extension_name)]
    disable_ext: Vec<String>,
    /// Offer a further SSE event, by number; bit 15 makes it global
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    sse_event: Vec<EventName>,
    /// The event that inject-nmi raises, by name or number; it is offered too
    #[arg(long, value_name = "ID", default_value = "local-software")]
    nmi_event: EventName,
    /// Append every SSE and PMU call, handler entry and completion to this file (- is standard output)
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::output))]
    trace: Option<PathBuf>,
    /// Run without seccomp and Landlock, for debugging and like-for-like benchmarks
    #[arg(long)]
    no_sandbox: bool,
    /// Write the guest's device tree to this file (- is standard output), and exit
    #[arg(long, value_name = "FILE", value_parser = endpoint::parser(endpoint::device_tree))]
    dump_dtb: Option<PathBuf>,
    /// Go on from this snapshot. --kernel, --initrd and --cmdline then say what a reboot starts
    #[arg(
        long,
        value_name = "FILE",
        conflicts_with_all = ["cpus", "memory", "disable_ext", "sse_event", "nmi_event", "dump_dtb"]
    )]
    restore: Option<PathBuf>,
    /// Read all of the snapshot's memory first, and check it
    #[arg(long, requires = "restore")]
    verify: bool,
}

impl RunOptions {
    /// Returns the exit status.
    pub fn run(self) -> Result<u8> {
        let config = VmConfig {
            kernel: self.kernel,
            kernel_unknown: false,
            initrd: self.initrd,
            cmdline: self.cmdline,
            cpus: self.cpus,
            memory: self.memory,
            devices: DeviceConfig {
                disk: self.disk,
                net: self.net,
                serial: self.serial,
            },
            on_reset: self.on_reset,
            disable_ext: self.disable_ext,
            sse_events: self.sse_event.iter().map(|name| name.0).collect(),
            nmi_event: self.nmi_event.0,
            trace: self.trace,
            restore: self.restore,
            verify: self.verify,
            qmp: self.qmp,
            gdb: self.gdb,
            paused: self.paused,
            sandbox: !self.no_sandbox,
        };
        let Some(path) = self.dump_dtb else {
            return Ok(event_loop::run(config)?.status());
        };
        let built = machine::build(config)?;
        WholeOutput::prepare(&path)?.write(&built.dtb)?;
        Ok(0)
    }
}

fn on_reset() -> impl TypedValueParser<Value = OnReset> {
    let actions = [
        ("reboot", "Start the guest again"),
        (
            "exit",
            "End with status 4, so that a kernel panic fails a CI job",
        ),
        (
            "pause",
            "Keep the guest as it is, for a look; also if it crashes or reports a failure",
        ),
    ];
    let actions = actions.map(|(name, help)| PossibleValue::new(name).help(help));
    PossibleValuesParser::new(actions).map(|name| match &*name.to_ascii_lowercase() {
        "reboot" => OnReset::Reboot,
        "exit" => OnReset::Exit,
        _ => OnReset::Pause,
    })
}

fn hart_count(text: &str) -> std::result::Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "write a whole number, 1 or more")
}

fn extension_name(text: &str) -> std::result::Result<String, std::convert::Infallible> {
    Ok(text.trim().to_ascii_lowercase())
}
