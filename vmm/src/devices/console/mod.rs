//! The console: a 16550 between the guest and the user's terminal, pipes or log file.

mod input;
mod terminal;
mod uart;

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

pub use self::input::{Escape, Input};
pub use self::terminal::restore as restore_terminal;
pub use self::uart::{State, Uart};
use super::Error;
use crate::output::Output;

/// Opens the host's end of the console: `log` with no input, or else the standard streams.
pub fn open(
    log: Option<&Path>,
    quit: Box<dyn Fn() + Send + Sync>,
) -> Result<(Output, Input), Error> {
    match log {
        // Appending harms no file that was named by mistake, and keeps an earlier run's log.
        Some(path) => match File::options().append(true).create(true).open(path) {
            Ok(file) => Ok((Output::new(file), Input::default())),
            Err(source) => Err(Error::Serial {
                path: path.into(),
                source,
            }),
        },
        None => standard_streams(quit).map_err(Error::Console),
    }
}

fn standard_streams(quit: Box<dyn Fn() + Send + Sync>) -> io::Result<(Output, Input)> {
    let output = Output::new(io::stdout().as_fd().try_clone_to_owned()?.into());
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let input = if !stdin.is_terminal() {
        Input::new(stdin, None)
    } else if terminal::in_background() {
        Input::default()
    } else {
        terminal::make_raw()?;
        crate::log::warn("this terminal is the guest's console; Ctrl-A x quits");
        Input::new(stdin, Some(Escape::new(quit)))
    };
    Ok((output, input))
}
