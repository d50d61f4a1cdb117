//! `cargo xtask`: builds Hartbreak for RISC-V and runs it, on an emulated host where need be.

mod cache;
mod demo;
mod dist;
mod host;
mod process;
mod shell;
mod stage;
mod suite;
mod system;
mod toolchain;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Reach a hung hart with an event, then profile one workload by interrupt and by SSE
    Demo(host::Host),
    /// Run the linters, the unit tests and the integration suite
    Test(suite::Suite),
    /// Measure, beside the peers
    Bench(suite::Suite),
    /// Put a million events through 8 harts, among pauses, snapshots, hotplug and resets
    Soak,
    /// Open a shell, or run a command, on a RISC-V KVM host with hartbreak on its path
    Host(shell::OnHost),
    /// Run a guest on bare OpenSBI, with no hypervisor
    Firmware(shell::OnFirmware),
    /// Build the static binary, a .deb and a tarball, in target/dist
    Dist,
    /// Run cargo with the RISC-V targets set up
    #[command(disable_help_flag = true)]
    Cargo {
        /// Link with the shared C library, as plain cargo does on RISC-V
        #[arg(long)]
        dynamic: bool,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        args: Vec<OsString>,
    },
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Demo(host) => demo::run(&host),
        Task::Test(task) => task.run(suite::Kind::Test),
        Task::Bench(task) => task.run(suite::Kind::Bench),
        Task::Soak => {
            let test = "xtask test hardening::soak --on server --long --show-output";
            run(Task::parse_from(test.split(' ')))
        }
        Task::Host(task) => task.run(),
        Task::Firmware(task) => task.run(),
        Task::Dist => dist::run(),
        Task::Cargo { dynamic, args } => {
            let mut cargo = toolchain::cargo_linking(dynamic)?;
            Ok(process::exit_code(cargo.args(args).status()?))
        }
    }
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
