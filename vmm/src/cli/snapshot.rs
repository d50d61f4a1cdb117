//! `hartbreak snapshot`, `hartbreak dump` and `hartbreak takeover`

use std::os::fd::AsFd;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use super::{Result, Target, endpoint, print};
use crate::qmp::Client;
use crate::qmp::schema::{DumpGuestMemory, PROGRESS_EVENT, SaveSnapshot};
use crate::snapshot::Written;
use crate::sys::new_file::{NewFile, Replace};
use crate::sys::progress::ProgressBar;

const DESCRIPTOR: &str = "output";

// A VM, and the file to write it to.
#[derive(Debug, clap::Args)]
pub struct Destination {
    #[command(flatten)]
    vm: Target,
    /// The file to write. Only you can read it
    #[arg(value_parser = endpoint::parser(endpoint::regular_file))]
    file: PathBuf,
    /// Replace the file if it exists, unless it is in use
    #[arg(long)]
    force: bool,
}

#[derive(Debug, clap::Args)]
pub struct Snapshot {
    #[command(flatten)]
    to: Destination,
    /// What the VM does afterwards [default: resume, or pause if the guest can write to a disk]
    #[arg(long, value_name = "ACTION", ignore_case = true)]
    then: Option<Then>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Then {
    /// Go on, if it was running
    Resume,
    /// Stay paused
    Pause,
    /// End, once the file is safe
    Quit,
}

impl Destination {
    /// Returns the connection, and whether a running VM was left paused.
    fn write(
        &self,
        command: &str,
        arguments: impl Serialize,
        forced: Replace,
    ) -> Result<(Client, bool)> {
        let replace = if self.force { forced } else { Replace::Never };
        let new = NewFile::create(&self.file, replace)?;
        let mut vm = self.vm.connect()?;
        vm.pass_descriptor(DESCRIPTOR, new.file.as_fd())?;
        let mut meter = ProgressBar::new("writing");
        let written: Written = vm.execute_watching(command, arguments, |event| {
            let number = |name| event["data"][name].as_u64().unwrap_or(0);
            if event["event"] == PROGRESS_EVENT {
                meter.show(number("done"), number("total"));
            }
        })?;
        let committed = new.commit();
        drop(meter);
        if committed.is_err() && written.held {
            vm.run("cont")?;
        }
        committed?;
        let (path, mib) = (
            self.file.display(),
            written.stored as f64 / f64::from(1 << 20),
        );
        print(&format!("wrote {path}: {mib:.1} MiB of memory in use"))?;
        Ok((vm, written.held))
    }

    pub fn dump(self) -> Result {
        let arguments = DumpGuestMemory {
            protocol: format!("fd:{DESCRIPTOR}"),
            ..Default::default()
        };
        self.write("dump-guest-memory", arguments, Replace::IfUnused)
            .map(drop)
    }
}

impl Snapshot {
    pub fn run(self) -> Result {
        let arguments = SaveSnapshot {
            fdname: DESCRIPTOR.into(),
            resume: self.then.map(|then| then == Then::Resume),
        };
        let saved = (self.to).write("save-snapshot", arguments, Replace::AlsoSnapshot)?;
        match (saved, self.then) {
            ((mut vm, _), Some(Then::Quit)) => Ok(vm.run("quit")?),
            ((_, true), None) => print(
                "The VM stays paused, as the guest's next write to a disk would outdate the snapshot.\n\
                 Copy its disks with `cp -p` before `hartbreak resume`, or end it with `hartbreak quit`.",
            ),
            _ => Ok(()),
        }
    }
}

pub fn take_over(vm: &Target) -> Result {
    let reply: Value = vm.connect()?.query("sse-takeover")?;
    let abandoned = &reply["abandoned"];
    print(&format!(
        "every event is unregistered and every hart masked; handlers abandoned: {abandoned}"
    ))
}
