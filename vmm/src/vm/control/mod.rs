//! The main thread: one event loop for the control socket, the devices and the harts' reports.

mod commands;
mod gdb;
mod jobs;
mod lifecycle;
mod meter;
mod signals;

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};
use serde_json::Value;

use super::Error;
use super::hart::Link;
use super::kvm::Vcpu;
use super::machine::Machine;
use super::state::Origin;
use crate::devices::watch;
use crate::options::Ending;
use crate::qmp::{self, Caller, Request, Server};
use commands::{Answer, Json, writing};
use jobs::Job;
use lifecycle::RunState;
use signals::Signals;

/// How long a VM that was told to end waits for a reader that takes nothing of its output.
const PATIENCE: Duration = Duration::from_secs(2);

/// What commands act on.
pub struct Control<'a> {
    machine: Machine<'a>,
    server: Option<Rc<RefCell<Server>>>,
    gdb: Option<Box<gdb::Gdb>>,
    state: RunState,
    /// The guest is kept still, whatever `state` says.
    is_held: bool,
    /// When the guest last began to run.
    resumed_at: Instant,
    /// Commands whose replies are yet to come.
    jobs: Vec<(Caller, Box<dyn Job>)>,
    writing: Option<writing::Writing>,
    /// A reset that waits for a disk: whether the guest asked for it, and the reason.
    pending_reset: Option<(bool, &'static str)>,
    /// Set when the loop is to end.
    ending: Option<Result<Ending, Error>>,
}

/// Starts the machine, and serves it until it ends.
pub fn run(
    mut machine: Machine,
    vcpus: Vec<Vcpu>,
    origin: Option<Origin>,
    socket: Option<qmp::Socket>,
    gdb: Option<qmp::Socket>,
) -> Result<Ending, Error> {
    let mut manager =
        EventManager::<Box<dyn MutEventSubscriber>>::new_with_capacity(16).map_err(loop_failed)?;
    let reports = machine.shared.reports().clone();
    // The watch is edge-triggered, so the eventfd need never be read.
    manager.add_subscriber(watch(reports.as_raw_fd(), || ()));
    let signals = Signals::catch(reports);
    for device in machine.shared.devices.subscribers() {
        manager.add_subscriber(device);
    }
    let server = socket.map(|socket| Rc::new(RefCell::new(Server::new(socket))));
    let server_id = server
        .clone()
        .map(|server| manager.add_subscriber(Box::new(server)));
    let gdb = gdb.map(gdb::Gdb::new).transpose();
    let gdb = gdb.map_err(|error| Error::Host("listen for gdb", error))?;
    if let Some(gdb) = &gdb {
        manager.add_subscriber(watch(gdb.descriptor(), || ()));
    }

    if !machine.options.no_sandbox {
        if server.is_some() {
            crate::snapshot::pages::Pages::page_map();
            super::state::HostMemory::get();
        }
        super::sandbox::enter()?;
    }
    let _queueing = crate::log::Queueing::start(PATIENCE);
    machine.shared.devices.start();
    machine.start(vcpus)?;
    if let Some(origin) = origin {
        machine.restore(origin)?;
    }
    let state = if machine.options.paused {
        RunState::Prelaunch
    } else {
        RunState::Running
    };
    let mut control = Control {
        machine,
        server,
        gdb,
        state,
        is_held: false,
        resumed_at: Instant::now(),
        jobs: Vec::new(),
        writing: None,
        pending_reset: None,
        ending: None,
    };
    loop {
        manager
            .run_with_timeout(control.timeout())
            .map_err(loop_failed)?;
        if let Some(number) = signals.caught() {
            control.end(Ending::Signal(number));
        }
        control.turn();
        if let Some(ending) = control.ending.take() {
            return control.finish(ending, signals);
        }
        if let Some((server, id)) = control.server.as_ref().zip(server_id) {
            server
                .borrow_mut()
                .watch(&mut manager.event_ops(id).map_err(loop_failed)?);
        }
    }
}

fn loop_failed(error: event_manager::Error) -> Error {
    Error::Host("run the event loop", std::io::Error::other(error))
}

impl Control<'_> {
    /// For epoll: milliseconds, or -1 for no limit. A wait too short for epoll is slept here.
    fn timeout(&self) -> i32 {
        let commands = self
            .server
            .as_ref()
            .is_some_and(|server| server.borrow().has_work());
        let reports = self.machine.shared.reports();
        if commands || reports.waiting() > 0 || reports.is_full() {
            return 0;
        }
        self.time_to_next_job().map_or(-1, |left| {
            if left < Duration::from_millis(1) {
                std::thread::sleep(left);
            }
            left.as_millis().try_into().unwrap_or(i32::MAX)
        })
    }

    fn turn(&mut self) {
        self.take_reports();
        self.wake_due_jobs();
        self.serve_gdb();
        let requests = self
            .server
            .as_ref()
            .map(|server| server.borrow_mut().requests());
        for Request { caller, command } in requests.into_iter().flatten() {
            let answer = match self.ending {
                None => commands::execute(self, &caller, &command),
                Some(_) => Err(qmp::Error::new("the VM is ending")),
            };
            match answer {
                Ok(Answer::Later(job)) => self.jobs.push((caller, job)),
                Ok(Answer::Now(value)) => self.reply(caller, Ok(value)),
                Err(error) => self.reply(caller, Err(error)),
            }
        }
    }

    /// One at a time, as acting on a report may discard those behind it.
    fn take_reports(&mut self) {
        // First, so that no job reports success with changed memory.
        if !self.secure_memory() {
            return;
        }
        for _ in 0..self.machine.shared.reports().waiting() {
            if let Some(report) = self.machine.shared.reports().next() {
                let survived = report.halts() && self.a_job_survives_the_guest();
                self.tell_jobs(&report);
                if !survived && !self.tell_gdb(&report) {
                    self.heed(report);
                }
            }
        }
        if self.machine.shared.reports().reopen() {
            self.machine.shared.links().iter().for_each(Link::unpark);
        }
    }

    fn reply(&self, caller: Caller, result: Result<Json, qmp::Error>) {
        if let Some(server) = &self.server {
            server.borrow_mut().reply(caller, result);
        }
    }

    /// Tells every QMP client.
    fn emit(&self, name: &str, data: Option<Value>) {
        if let Some(server) = &self.server {
            server.borrow_mut().emit(name, data);
        }
    }

    fn finish(mut self, ending: Result<Ending, Error>, signals: Signals) -> Result<Ending, Error> {
        for (caller, _) in std::mem::take(&mut self.jobs) {
            self.reply(
                caller,
                Err(qmp::Error::new(
                    "the VM ended before the command had finished",
                )),
            );
        }
        self.dismiss_gdb(ending.as_ref().map_or(1, |ending| ending.status()));
        // A guest that ended by itself waits for its reader like any program; a signal can end that.
        let hurried = matches!(ending, Ok(Ending::Quit | Ending::Signal(_)));
        let _still_caught = hurried.then_some(signals);
        let whole = self.machine.end(hurried.then_some(PATIENCE));
        match ending {
            Ok(Ending::PowerOff) if !whole => Err(Error::OutputLost),
            ending => ending,
        }
    }
}
