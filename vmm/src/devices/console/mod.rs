//! The console: a 16550 between the guest and the user's terminal, pipes or log file.

mod input;
mod uart;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

pub use self::input::{Escape, Input};
pub use self::uart::{State, Uart};
use super::Error;
use crate::sys::output::Output;
use crate::sys::output_file::{self, STDOUT};

/// Opens the host's end of the console: `log` with no input, or else the standard streams.
pub fn open(
    log: Option<&Path>,
    quit: Box<dyn Fn() + Send + Sync>,
) -> Result<(Output, Input), Error> {
    let path = log.unwrap_or(STDOUT.as_ref());
    let output = Output::new(output_file::append(path).map_err(Error::Serial)?);
    let input = match path == STDOUT {
        true => standard_input(quit).map_err(Error::Console)?,
        false => Input::default(),
    };
    Ok((output, input))
}

fn standard_input(quit: Box<dyn Fn() + Send + Sync>) -> io::Result<Input> {
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    match stdin.is_terminal() {
        true => Input::from_terminal(stdin, Escape::new(quit)),
        false => Ok(Input::new(stdin, None)),
    }
}
