//! What stands for this module where the build is not for RISC-V. The client commands still work.

use crate::options::{BridgeAction, Ending, RunOptions};

#[derive(Debug, thiserror::Error)]
#[error(
    "this command needs a RISC-V host with /dev/kvm, and this is {}; `cargo xtask host` gives an emulated one",
    std::env::consts::ARCH
)]
pub struct Error;

pub fn run(_: &RunOptions) -> Result<Ending, Error> {
    Err(Error)
}

pub fn manage_bridge(_: BridgeAction) -> Result<(String, bool), Error> {
    Err(Error)
}

pub fn check() -> (String, bool) {
    (Error.to_string(), false)
}
