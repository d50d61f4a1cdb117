//! The QMP commands: their table, and a module for each kind.

mod control;
mod inject;
mod kernel;
mod queries;
mod snapshot;
mod storm;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::jobs::Audience;
use super::schema::JobId;
use super::{Caller, Command, Error, Monitor, Server};
use crate::debug::{exact, sweep};
use crate::inspect::{profile, sampler};
use crate::machine::Busy::{self, Held, Resetting, Saving};
use crate::machine::job::{Job, Json, value};
use crate::machine::{Machine, Result};

pub enum Answer {
    Now(Json),
    Later(Box<dyn Job>, Audience),
}

pub struct Context<'a> {
    pub machine: &'a mut Machine,
    pub monitor: &'a mut Monitor,
    pub caller: &'a Caller,
    pub command: &'a Command,
}

enum Handler {
    /// Takes no arguments.
    Plain(fn(&mut Machine) -> Result<Answer>),
    Full(fn(Context) -> Result<Answer>),
}

/// For a command that changes nothing that is being saved or loaded. An event that is raised
/// meanwhile only becomes pending.
const ANY: &[Busy] = &[Resetting, Held, Saving];

/// Each with the work in progress that it can run beside.
#[rustfmt::skip]
const COMMANDS: &[(&str, &[Busy], Handler)] = {
    use Handler::{Full, Plain};
    &[
        ("query-commands", ANY, Plain(|_| list())),
        ("query-version", ANY, Plain(|_| now(super::version()))),
        ("query-status", ANY, Plain(|machine| now(control::status(machine)))),
        ("query-cpus-fast", ANY, Plain(|machine| now(queries::cpus(machine)))),
        ("query-sse", ANY, Plain(|machine| now(queries::sse(machine)))),
        ("query-kernel", ANY, Plain(kernel::query)),
        ("query-memory", ANY, Full(|it| kernel::memory(it.machine, it.command.arguments()?))),
        ("stop", ANY, Plain(|machine| done(machine.stop()))),
        ("cont", &[Held], Plain(|machine| done(machine.cont()))),
        ("system_reset", &[Resetting, Held], Plain(control::reset)),
        ("quit", ANY, Plain(control::quit)),
        ("inject-sse", ANY, Full(|it| inject::sse(it.machine, it.command.arguments()?))),
        ("inject-storm", &[Held], Full(|it| it.start(storm::start))),
        // It writes its record to RAM.
        ("inject-memory-error", &[], Full(|it| inject::memory_error(it.machine, it.command.arguments()?))),
        ("profile", &[Held], Full(|it| it.start(profile::start))),
        ("query-stacks", ANY, Plain(|machine| now(machine.shared.try_on_all(sampler::stack)?))),
        ("job-cancel", ANY, Full(|it| done(it.monitor.jobs.cancel(&it.command.arguments::<JobId>()?.id)))),
        ("inject-sse-at", &[Held], Full(|it| it.start(exact::inject))),
        ("sweep-sse", &[Held], Full(|it| it.start(sweep::start))),
        ("inject-nmi", ANY, Plain(|machine| done(inject::nmi(machine)))),
        ("sse-takeover", &[Held], Plain(inject::take_over)),
        ("save-snapshot", &[Held], Full(snapshot::save)),
        ("dump-guest-memory", &[Held], Full(snapshot::dump)),
    ]
};

pub fn execute(context: Context) -> Result<Answer> {
    let (status, command) = (context.machine.status(), context.command);
    if status.is_ending() {
        return Err("the VM is ending".into());
    }
    let unknown =
        || Error::command_not_found(format!("The command {} has not been found", command.name));
    let found = COMMANDS.iter().find(|(name, ..)| *name == command.name);
    let (_, tolerated, handler) = found.ok_or_else(unknown)?;
    status.check_idle(tolerated)?;
    match handler {
        Handler::Plain(handler) => command.no_arguments().map(|()| handler(context.machine))?,
        Handler::Full(handler) => handler(context),
    }
}

impl Context<'_> {
    /// Starts a job, under the `job-id` among its arguments if there is one.
    fn start<A: DeserializeOwned>(
        self,
        start: fn(&mut Machine, A) -> Result<Box<dyn Job>>,
    ) -> Result<Answer> {
        let arguments = self.command.arguments()?;
        let audience = self.monitor.jobs.audience_for(self.command.job_id())?;
        Ok(Answer::Later(start(self.machine, arguments)?, audience))
    }
}

fn now(reply: impl Serialize) -> Result<Answer> {
    value(reply).map(Answer::Now)
}

fn done(result: Result) -> Result<Answer> {
    result.and_then(|()| now(json!({})))
}

fn list() -> Result<Answer> {
    let names = COMMANDS.iter().map(|(name, ..)| *name);
    let names = Server::COMMANDS.into_iter().chain(names);
    now(names.map(|name| json!({"name": name})).collect::<Value>())
}
