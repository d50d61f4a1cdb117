//! The control socket at work: runs its clients' commands, and tells them what happens.

use std::cell::RefCell;
use std::rc::Rc;

use serde_json::{Value, json};

use super::commands::{self, Answer, Context};
use super::jobs::{Clients, Jobs, Report};
use super::schema::PROGRESS_EVENT;
use super::{Caller, Error, Request, Server};
use crate::machine::job::Json;
use crate::machine::{ExitReason, Machine, Notification, Result};

pub struct Monitor {
    pub jobs: Jobs<Rc<RefCell<Server>>, Machine>,
}

impl Monitor {
    pub fn new(server: Rc<RefCell<Server>>, machine: &mut Machine) -> Self {
        let jobs = Jobs::new(server.clone());
        machine.notify = Box::new(move |notification| {
            let (name, data) = event(notification);
            server.borrow_mut().emit(name, data);
        });
        Self { jobs }
    }

    pub fn server(&self) -> &RefCell<Server> {
        &self.jobs.clients
    }

    pub fn execute(&mut self, machine: &mut Machine, Request { caller, command }: Request) {
        let context = Context {
            machine,
            monitor: self,
            caller: &caller,
            command: &command,
        };
        match commands::execute(context) {
            Ok(Answer::Later(job, audience)) => self.jobs.add(caller, job, audience),
            Ok(Answer::Now(value)) => self.jobs.clients.reply(caller, Ok(value)),
            Err(error) => self.jobs.clients.reply(caller, Err(error)),
        }
    }
}

impl Clients for Rc<RefCell<Server>> {
    type Caller = Caller;

    fn is_listening(&self, caller: &Caller) -> bool {
        self.borrow().is_listening(caller)
    }

    fn report(&self, caller: &Caller, report: Report) {
        match report.id {
            Some(_) => self
                .borrow_mut()
                .tell(caller, "JOB_PROGRESS", json!(report)),
            None => self.borrow_mut().emit(PROGRESS_EVENT, Some(json!(report))),
        }
    }

    fn reply(&self, caller: Caller, result: Result<Json>) {
        let result = result.map_err(|error| error.downcast().map_or_else(Error::new, |own| *own));
        self.borrow_mut().reply(caller, result);
    }
}

fn event(notification: Notification) -> (&'static str, Option<Value>) {
    let cause = |guest: bool, reason: &str| Some(json!({"guest": guest, "reason": reason}));
    match notification {
        Notification::Stop => ("STOP", None),
        Notification::Resume => ("RESUME", None),
        Notification::Reset { by_guest: true } => ("RESET", cause(true, "guest-reset")),
        Notification::Reset { .. } => ("RESET", cause(false, "host-qmp-system-reset")),
        Notification::Panic { is_kept } => {
            let action = if is_kept { "pause" } else { "poweroff" };
            ("GUEST_PANICKED", Some(json!({"action": action})))
        }
        Notification::Hsm { hart, stopped } => {
            let name = if stopped {
                "HART_STOPPED"
            } else {
                "HART_STARTED"
            };
            (name, Some(json!({"hart": hart})))
        }
        Notification::Shutdown(reason) => {
            let data = match reason {
                Some(ExitReason::PowerOff) => cause(true, "guest-shutdown"),
                Some(ExitReason::Failure | ExitReason::Crash) => cause(true, "guest-panic"),
                Some(ExitReason::Reset) => cause(true, "guest-reset"),
                Some(ExitReason::Quit) => cause(false, "host-qmp-quit"),
                Some(ExitReason::Signal(_)) => cause(false, "host-signal"),
                None => cause(false, "host-error"),
            };
            ("SHUTDOWN", data)
        }
    }
}
