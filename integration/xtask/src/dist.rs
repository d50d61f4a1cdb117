//! `cargo xtask dist`.

use std::fs;
use std::process::ExitCode;

use anyhow::Result;

use crate::stage::Hartbreak;
use crate::toolchain::workspace;

pub fn run() -> Result<ExitCode> {
    let dist = workspace().join("target/dist");
    let built = Hartbreak::build("dist")?.binary;
    fs::create_dir_all(&dist)?;
    let binary = dist.join("hartbreak");
    fs::copy(built, &binary)?;
    println!("{}", binary.display());
    Ok(ExitCode::SUCCESS)
}
