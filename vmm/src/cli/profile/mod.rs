//! `hartbreak profile`

mod summary;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Result, Target, job, print};
use crate::qmp::{schema, tools};
use crate::symbols::SymbolOptions;
use crate::{log, units};
use summary::Summary;

#[derive(Debug, clap::Args)]
pub struct Profile {
    #[command(flatten)]
    vm: Target,
    /// Samples a second on each hart, like 99 or 4kHz
    #[arg(long, value_name = "HZ", default_value = "999", value_parser = units::parse_rate)]
    rate: f64,
    /// How long to sample, like 500ms or 1m; Ctrl-C ends it early
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = units::parse_duration)]
    duration: Duration,
    /// Write folded stacks to this file, or a flame graph if its name ends in .svg
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Sample only these harts
    #[arg(long, value_name = "N", value_delimiter = ',')]
    hart: Vec<usize>,
    /// Take the pc without its callers, which disturbs the guest less
    #[arg(long)]
    pc_only: bool,
    /// How many functions to list
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    #[command(flatten)]
    symbols: SymbolOptions,
}

impl Profile {
    pub fn run(self) -> Result {
        let mut client = self.vm.connect()?;
        let symbols = self.symbols.load_if_any(&mut client)?;
        // A path that cannot be written must not cost the user a long wait.
        let cannot_write = |path, error| format!("cannot write {path:?}: {error}");
        if let Some(path) = &self.output {
            try_to_write(path).map_err(|error| cannot_write(path, error))?;
        }
        if !client.query::<schema::Status>("query-status")?.running {
            log::warn("the VM is paused, and gives samples only once it is resumed");
        }
        let arguments = tools::Profile {
            rate: self.rate,
            duration: self.duration.as_secs_f64(),
            harts: self.hart,
            pc_only: self.pc_only,
            job_id: Some(job::new_id()),
        };
        let mut summary = Summary::new(&symbols, self.rate);
        let end = job::follow(&self.vm, &mut client, "profile", arguments, |progress| {
            progress
                .samples
                .into_iter()
                .for_each(|samples| summary.add(samples));
            format!("{} samples of busy harts", summary.kept())
        });
        match end {
            Ok(samples) => summary.add(samples),
            Err(error) if summary.kept() == 0 => return Err(error.into()),
            Err(error) => log::warn(format_args!("the profile is cut short: {error}")),
        }
        let symbols = self.symbols.reload(&symbols, &mut client);
        summary.symbols = &symbols;
        summary.name_stacks();
        print(&summary.text(self.top, !self.pc_only))?;
        match &self.output {
            Some(path) if summary.kept() == 0 => {
                Err(format!("no hart was busy, so {path:?} was not written").into())
            }
            Some(path) => Ok(write(path, &summary).map_err(|error| cannot_write(path, error))?),
            None => Ok(()),
        }
    }
}

/// Leaves the path as it is. A pipe is not tried, as its reader would take that for the end.
fn try_to_write(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(file) if file.is_file() || file.is_dir() => {
            File::options().write(true).open(path).map(drop)
        }
        Ok(_) => Ok(()),
        Err(_) => File::create_new(path).and_then(|_| fs::remove_file(path)),
    }
}

fn write(path: &Path, summary: &Summary) -> io::Result<()> {
    if !path
        .extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("svg"))
    {
        return fs::write(path, summary.folded());
    }
    let mut svg = Vec::new();
    summary.flame_graph(&mut svg)?;
    fs::write(path, svg)
}
