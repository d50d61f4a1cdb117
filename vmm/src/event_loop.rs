//! The main thread: one event loop for the vCPUs' events, the devices, the control socket and gdb.

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_manager::{EventManager, MutEventSubscriber, SubscriberOps};

use crate::config::VmConfig;
use crate::debug::gdb::Gdb;
use crate::events::{EventQueue, VmEvent};
use crate::kvm::KVM_SET_ONE_REG;
use crate::machine::{self, Built, ExitReason, Machine, Result, cannot};
use crate::memory::pages::Pages;
use crate::qmp::{Monitor, Server};
use crate::snapshot::Origin;
use crate::sys::host_memory::HostMemory;
use crate::sys::socket::Socket;
use crate::sys::termination::Termination;
use crate::sys::watch::watch;
use crate::sys::{log, sandbox};

/// How long a VM that was told to end waits for a reader that takes nothing of its output.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The machine, and those who hear its events before it acts on them.
struct Vmm {
    machine: Rc<RefCell<Machine>>,
    events: Arc<EventQueue>,
    monitor: Option<RefCell<Monitor>>,
    gdb: Option<Rc<RefCell<Gdb>>>,
}

/// Runs a VM until it ends.
pub fn run(mut config: VmConfig) -> Result<ExitReason> {
    let origin = config
        .restore
        .clone()
        .map(|path| Origin::open(&path, &mut config))
        .transpose()?;
    let qmp = config.qmp.as_deref().map(Socket::bind).transpose()?;
    let gdb = config.gdb.as_deref().map(Socket::bind).transpose()?;
    let Built {
        mut machine, vcpus, ..
    } = machine::build(config)?;

    let failed = cannot("run the event loop");
    let mut manager =
        EventManager::<Box<dyn MutEventSubscriber>>::new_with_capacity(16).map_err(&failed)?;
    for device in machine.shared.devices.subscribers() {
        manager.add_subscriber(device);
    }
    let server = qmp.map(|socket| Rc::new(RefCell::new(Server::new(socket))));
    let monitor = server
        .clone()
        .map(|server| RefCell::new(Monitor::new(server, &mut machine)));
    let server = server.map(|server| (manager.add_subscriber(Box::new(server.clone())), server));
    let (events, machine) = (
        machine.shared.events.clone(),
        Rc::new(RefCell::new(machine)),
    );
    let gdb = gdb
        .map(|socket| Gdb::new(machine.clone(), socket))
        .transpose();
    let gdb = gdb
        .map_err(cannot("listen for gdb"))?
        .map(|gdb| Rc::new(RefCell::new(gdb)));
    gdb.clone().map(|gdb| manager.add_subscriber(Box::new(gdb)));
    let termination = Termination::catch(events.clone());
    let vmm = Rc::new(Vmm {
        machine,
        events,
        monitor,
        gdb,
    });
    let subscriber = vmm.clone();
    // The watch is edge-triggered, so the eventfd need never be read.
    manager.add_subscriber(watch(vmm.events.as_raw_fd(), move || {
        subscriber.take_events()
    }));

    let mut machine = vmm.machine.borrow_mut();
    if machine.config.sandbox {
        enter_sandbox(&machine.config)?;
    }
    let _queueing = log::Queueing::start(TIMEOUT);
    machine.start(vcpus)?;
    origin
        .map(|origin| origin.restore(&mut machine))
        .transpose()?;
    if !machine.config.paused {
        machine.cont()?;
    }
    drop(machine);
    loop {
        manager.run_with_timeout(vmm.timeout()).map_err(&failed)?;
        vmm.run_commands();
        let exit = vmm.machine.borrow().exit();
        if let Some(exit) = exit {
            return vmm.finish(exit, termination);
        }
        if let Some((id, server)) = &server {
            server
                .borrow_mut()
                .watch(&mut manager.event_ops(*id).map_err(&failed)?);
        }
    }
}

/// Opens first what a snapshot or a sweep will need.
fn enter_sandbox(config: &VmConfig) -> Result {
    if config.qmp.is_some() || config.restore.is_some() {
        Pages::page_map();
        HostMemory::get();
    }
    let advice = "it needs a kernel with seccomp, or --no-sandbox";
    Ok(sandbox::enter(KVM_SET_ONE_REG)
        .map_err(|error| format!("cannot enter the sandbox: {error}; {advice}"))?)
}

impl Vmm {
    /// For epoll: milliseconds, or -1 for no limit. A wait too short for epoll is slept here.
    fn timeout(&self) -> i32 {
        let due = self
            .monitor
            .as_ref()
            .map(RefCell::borrow)
            .and_then(|monitor| {
                let has_commands = monitor.server().borrow().has_work();
                has_commands.then(Instant::now).or(monitor.jobs.deadline())
            });
        due.map_or(-1, |due| {
            let left = due.saturating_duration_since(Instant::now());
            if left < Duration::from_millis(1) {
                std::thread::sleep(left);
            }
            left.as_millis().try_into().unwrap_or(i32::MAX)
        })
    }

    /// Gives the due jobs a turn, and then each client one command.
    fn run_commands(&self) {
        // First, so that no job reports success with changed memory.
        let is_intact = self.machine.borrow_mut().secure_memory();
        let Some(monitor) = self.monitor.as_ref().filter(|_| is_intact) else {
            return;
        };
        monitor
            .borrow_mut()
            .jobs
            .run_due(&mut self.machine.borrow_mut());
        let requests = monitor.borrow().server().borrow_mut().requests();
        for request in requests {
            monitor
                .borrow_mut()
                .execute(&mut self.machine.borrow_mut(), request);
            self.take_events();
        }
    }

    /// One at a time, as acting on an event may discard those behind it.
    fn take_events(&self) {
        if let Some(number) = Termination::caught() {
            self.machine.borrow_mut().end(ExitReason::Signal(number));
        }
        if !self.machine.borrow_mut().secure_memory() {
            return;
        }
        self.dispatch_reset();
        for event in std::iter::from_fn(|| self.events.next()).take(self.events.waiting()) {
            self.dispatch(event);
            self.dispatch_reset();
        }
        if self.events.reopen() {
            self.machine.borrow().shared.unpark_all();
        }
        if self.events.waiting() > 0 || self.events.is_full() {
            self.events.wake();
        }
    }

    fn dispatch_reset(&self) {
        if self.machine.borrow().status().was_reset() {
            self.dispatch(VmEvent::Reset);
        }
    }

    fn dispatch(&self, event: VmEvent) {
        let by_job = |it: &RefCell<Monitor>| {
            it.borrow_mut()
                .jobs
                .on_event(&mut self.machine.borrow_mut(), &event)
        };
        let is_taken = self.monitor.as_ref().is_some_and(by_job)
            || (self.gdb.as_ref()).is_some_and(|gdb| gdb.borrow_mut().on_event(&event));
        if !is_taken {
            self.machine.borrow_mut().handle_event(event);
        }
    }

    fn finish(&self, exit: Result<ExitReason>, termination: Termination) -> Result<ExitReason> {
        if let Some(monitor) = &self.monitor {
            monitor.borrow_mut().jobs.abort_all();
        }
        if let Some(gdb) = &self.gdb {
            gdb.borrow_mut()
                .dismiss(exit.as_ref().map_or(1, |reason| reason.status()));
        }
        // A guest that ended by itself waits for its reader like any program; a signal can end that.
        let is_hurried = matches!(exit, Ok(ExitReason::Quit | ExitReason::Signal(_)));
        let _still_caught = is_hurried.then_some(termination);
        let is_whole = self
            .machine
            .borrow()
            .shut_down(is_hurried.then_some(TIMEOUT));
        match exit {
            Ok(ExitReason::PowerOff) if !is_whole => {
                Err("the guest powered off, but some of its output was lost".into())
            }
            exit => exit,
        }
    }
}
