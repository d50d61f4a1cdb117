//! The QMP commands: their table, and a module for each kind.

mod dump;
mod exact;
pub mod inject;
mod kernel;
mod profile;
mod queries;
mod ras;
mod snapshot;
mod storm;
mod sweep;
pub mod writing;

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::Control;
use super::jobs::Job;
use crate::options::Ending;
use crate::qmp::{self, Caller, Command, Server};

/// A reply as text. A tree of values would cost several times as much to make and to free.
pub type Json = Box<RawValue>;

pub enum Answer {
    Now(Json),
    Later(Box<dyn Job>),
}

pub type Result<T = Answer> = std::result::Result<T, qmp::Error>;

enum Handler {
    /// Takes no arguments and returns nothing.
    Action(fn(&mut Control) -> Result<()>),
    /// Takes no arguments.
    Query(fn(&mut Control) -> Result),
    Full(fn(&mut Control, &Caller, &Command) -> Result),
}

const COMMANDS: &[(&str, Handler)] = &[
    ("query-commands", Handler::Query(|_| list())),
    ("query-version", Handler::Query(|_| now(qmp::version()))),
    (
        "query-status",
        Handler::Query(|control| now(control.status())),
    ),
    (
        "query-cpus-fast",
        Handler::Query(|control| now(queries::cpus(control))),
    ),
    (
        "query-sse",
        Handler::Query(|control| now(queries::sse(control))),
    ),
    ("query-kernel", Handler::Query(kernel::query)),
    (
        "query-memory",
        Handler::Full(|control, _, command| kernel::memory(control, command.arguments()?)),
    ),
    ("stop", Handler::Action(|control| control.stop())),
    ("cont", Handler::Action(|control| control.cont())),
    (
        "system_reset",
        Handler::Query(|control| control.system_reset()),
    ),
    ("quit", Handler::Action(quit)),
    (
        "inject-sse",
        Handler::Full(|control, _, command| inject::sse(control, command.arguments()?)),
    ),
    (
        "inject-storm",
        Handler::Full(|control, _, command| storm::start(control, command.arguments()?)),
    ),
    (
        "inject-memory-error",
        Handler::Full(|control, _, command| ras::memory_error(control, command.arguments()?)),
    ),
    (
        "profile",
        Handler::Full(|control, _, command| profile::start(control, command.arguments()?)),
    ),
    ("query-stacks", Handler::Query(profile::stacks)),
    (
        "job-cancel",
        Handler::Full(|control, _, command| super::meter::cancel(control, command.arguments()?)),
    ),
    (
        "inject-sse-at",
        Handler::Full(|control, _, command| exact::inject(control, command.arguments()?)),
    ),
    (
        "sweep-sse",
        Handler::Full(|control, _, command| sweep::start(control, command.arguments()?)),
    ),
    ("inject-nmi", Handler::Action(inject::nmi)),
    ("sse-takeover", Handler::Query(snapshot::take_over)),
    (
        "save-snapshot",
        Handler::Full(|control, caller, command| {
            snapshot::save(control, caller, command.arguments()?)
        }),
    ),
    (
        "dump-guest-memory",
        Handler::Full(|control, caller, command| dump::dump(control, caller, command.arguments()?)),
    ),
];

pub fn execute(control: &mut Control, caller: &Caller, command: &Command) -> Result {
    let unknown = || {
        qmp::Error::command_not_found(format!("The command {} has not been found", command.name))
    };
    let mut commands = COMMANDS.iter();
    let (name, handler) = commands
        .find(|(name, _)| *name == command.name)
        .ok_or_else(unknown)?;
    // QMP promises that a malformed command has no effect, and being admitted is one.
    if !matches!(handler, Handler::Full(_)) {
        command.no_arguments()?;
    }
    control.admit(name)?;
    match handler {
        Handler::Action(action) => action(control).and_then(|()| now(json!({}))),
        Handler::Query(query) => query(control),
        Handler::Full(handler) => handler(control, caller, command),
    }
}

pub fn value(reply: impl Serialize) -> Result<Json> {
    to_raw_value(&reply).map_err(qmp::Error::new)
}

pub fn now(reply: impl Serialize) -> Result {
    value(reply).map(Answer::Now)
}

fn list() -> Result {
    let names = Server::COMMANDS
        .into_iter()
        .chain(COMMANDS.iter().map(|(name, _)| *name));
    now(names.map(|name| json!({"name": name})).collect::<Value>())
}

fn quit(control: &mut Control) -> Result<()> {
    control.end(Ending::Quit);
    Ok(())
}
