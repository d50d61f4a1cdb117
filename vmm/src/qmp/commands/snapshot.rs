//! `save-snapshot` and `dump-guest-memory`.

use std::fs::File;

use rustix::fs::{OFlags, fcntl_getfl};

use super::{Answer, Context};
use crate::machine::Result;
use crate::qmp::jobs::Audience;
use crate::qmp::schema::{DumpGuestMemory, SaveSnapshot};
use crate::snapshot::{write_dump, write_snapshot};

pub fn save(context: Context) -> Result<Answer> {
    let SaveSnapshot { fdname, resume } = context.command.arguments()?;
    let file = take_empty_file(&context, &fdname)?;
    let job = write_snapshot(context.machine, file, resume)?;
    Ok(Answer::Later(job, Audience::Everybody))
}

pub fn dump(context: Context) -> Result<Answer> {
    let arguments: DumpGuestMemory = context.command.arguments()?;
    let name = arguments.protocol.strip_prefix("fd:").ok_or(
        "the VM opens no path; pass a descriptor with getfd and name it as fd:NAME, or use `hartbreak dump`",
    )?;
    if arguments.detach || arguments.format.is_some_and(|format| format != "elf") {
        return Err("only the format elf is written, without detach".into());
    }
    let file = take_empty_file(&context, name)?;
    Ok(Answer::Later(
        write_dump(context.machine, file)?,
        Audience::Everybody,
    ))
}

/// Takes the descriptor that the caller passed, if nothing can be lost by writing to it.
fn take_empty_file(context: &Context, name: &str) -> Result<File> {
    let mut server = context.monitor.server().borrow_mut();
    let file = File::from(server.take_descriptor(context.caller, name)?);
    let (metadata, flags) = (file.metadata()?, fcntl_getfl(&file)?);
    let is_writable = flags.intersects(OFlags::RWMODE) && !flags.contains(OFlags::APPEND);
    if !(metadata.is_file() && metadata.len() == 0 && is_writable) {
        return Err(format!(
            "the descriptor {name:?} must be of an empty regular file, open for writing and not for appending"
        ).into());
    }
    Ok(file)
}
