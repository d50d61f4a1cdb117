//! `hartbreak profile`

mod summary;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use self::summary::Summary;
use super::symbols::SymbolOptions;
use super::{Result, Target, endpoint, job, print, print_to};
use crate::inspect;
use crate::qmp::schema;
use crate::sys::new_file::WholeOutput;
use crate::sys::output_file::STDOUT;
use crate::sys::{file_lock, log, units};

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
    /// Write folded stacks to this file (- is standard output), or a flame graph if its name ends in .svg
    #[arg(short, long, value_name = "FILE", value_parser = endpoint::parser(endpoint::profile))]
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
        // The symbols are in memory by now, but their file is no output while we run.
        let symbol_file = self.symbols.symbols.as_ref().filter(|path| path.is_file());
        let _in_use = symbol_file.map(|path| File::open(path).inspect(file_lock::lock_input));
        // A path that cannot be written must not cost the user a long wait.
        let output = self.output.as_deref().map(WholeOutput::prepare);
        let output = self.output.as_deref().zip(output.transpose()?);
        if !client.query::<schema::Status>("query-status")?.running {
            log::warn("the VM is paused, and gives samples only once it is resumed");
        }
        let arguments = inspect::schema::Profile {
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
        let symbols = self.symbols.file().reload(&symbols, &mut client);
        summary.symbols = &symbols;
        summary.name_stacks();
        let table = summary.text(self.top, !self.pc_only);
        match output {
            Some((path, _)) if path == STDOUT => print_to(io::stderr(), &table)?,
            _ => print(&table)?,
        }
        match output {
            Some((path, _)) if summary.kept() == 0 => {
                Err(format!("no hart was busy, so {path:?} was not written").into())
            }
            Some((path, output)) => Ok(output.write(&render(path, &summary)?)?),
            None => Ok(()),
        }
    }
}

fn render(path: &Path, summary: &Summary) -> io::Result<Vec<u8>> {
    if !endpoint::has_extension(path, &["svg"]) {
        return Ok(summary.folded().into());
    }
    let mut svg = Vec::new();
    summary.flame_graph(&mut svg)?;
    Ok(svg)
}
