//! `cargo xtask demo`.

use std::io;
use std::process::ExitCode;

use anyhow::Result;

use crate::host::{Host, Job};
use crate::process::quote;
use crate::stage::Stage;

pub fn run(host: &Host) -> Result<ExitCode> {
    let stage = Stage::with_hartbreak("release")?;
    let script = quote(include_str!("demo.sh"))?;
    let job = Job {
        script: format!("exec {} sh -c {script}\n", host.as_user()?),
        stage: &stage,
        tests: &[],
        shares: &[],
        terminal: false,
        patience: None,
    };
    host.announce();
    Ok(host.run(&job, &mut io::stdout())?.into())
}
