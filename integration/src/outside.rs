//! For tests in a module named `outside`, which run beside the hosts and can start machines.

use std::process::Command;

use crate::files::{self, setting};

/// The command `cargo xtask ARGS`, in the workspace.
pub fn xtask(args: &[&str]) -> Command {
    let mut command = Command::new(setting("HARTBREAK_XTASK"));
    command.args(args).current_dir(files::source(""));
    command
}

/// Boots `kernel` on bare OpenSBI. `options` are those of `cargo xtask firmware`.
pub fn firmware(kernel: &str, options: &[&str]) -> Command {
    let mut command = xtask(&["firmware", "--kernel", kernel]);
    command.args(options);
    command
}

/// Boots a host with the `options` of `cargo xtask host`, and runs `hartbreak ARGS` on it.
pub fn hartbreak(options: &[&str], args: &[&str]) -> Command {
    let mut command = xtask(&["host", "--no-build", "--user"]);
    command.args(options).arg("--");
    command.arg(files::hartbreak()).args(args);
    command
}

/// The same as root, once the bridge is installed.
pub fn bridged_hartbreak(options: &[&str], args: &[&str]) -> Command {
    let mut command = xtask(&["host", "--no-build"]);
    let script = r#""$0" bridge install >&2 && exec "$0" "$@""#;
    command.args(options).args(["--", "sh", "-c", script]);
    command.arg(files::hartbreak()).args(args);
    command
}
