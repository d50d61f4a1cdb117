//! `--gdb`: gdb's remote protocol, served from the event loop to one client at a time.

mod arch;
mod client;
mod monitor;
mod target;
mod wire;

use std::cell::RefCell;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::{Duration, Instant};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use vmm_sys_util::timerfd::TimerFd;

use self::client::{Client, Parting};
use self::wire::{Outbox, Wire};
use super::session::STEP_POLL;
use crate::events::VmEvent;
use crate::machine::{self, Busy, Machine};
use crate::sys::log;
use crate::sys::socket::Socket;

pub struct Gdb {
    machine: Rc<RefCell<Machine>>,
    socket: Socket,
    /// Brings a turn although nothing has arrived.
    timer: TimerFd,
    client: Option<Client>,
    watched: Option<Rc<UnixStream>>,
}

impl Gdb {
    pub fn new(machine: Rc<RefCell<Machine>>, socket: Socket) -> std::io::Result<Self> {
        Ok(Self {
            machine,
            socket,
            timer: TimerFd::new()?,
            client: None,
            watched: None,
        })
    }

    /// Tells whether gdb has taken the event, which the machine must then leave alone.
    pub fn on_event(&mut self, event: &VmEvent) -> bool {
        if self.client.is_none() || matches!(event, VmEvent::Ended(..)) {
            return false;
        }
        self.wake_at(Instant::now());
        self.with_client(|client, machine| client.hear(machine, event))
    }

    /// The VM is ending with this status.
    pub fn dismiss(&mut self, status: u8) {
        if let Some(client) = self.client.take() {
            client.dismiss(status);
        }
    }

    /// Sees the client off if `work` ends in its parting.
    fn with_client(
        &mut self,
        work: impl FnOnce(&mut Client, &mut Machine) -> Result<bool, Parting>,
    ) -> bool {
        let machine = &mut self.machine.borrow_mut();
        let result = self
            .client
            .as_mut()
            .map_or(Ok(false), |client| work(client, machine));
        result.unwrap_or_else(|parting| {
            if let Some(client) = self.client.take() {
                client.part(machine, parting);
            }
            false
        })
    }

    fn wake_at(&mut self, time: Instant) {
        // Zero would disarm it. The call cannot fail on a timer.
        let delay = time.saturating_duration_since(Instant::now());
        let _ = self.timer.reset(delay + Duration::from_nanos(1), None);
    }

    fn attach(&mut self, stream: UnixStream, ops: &mut EventOps) -> machine::Result {
        let (stream, outbox) = (Rc::new(stream), Outbox::default());
        let wire = Wire {
            stream: stream.clone(),
            outbox,
        };
        self.client = Some(Client::attach(&mut self.machine.borrow_mut(), wire)?);
        let edges = EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED;
        if let Err(error) = ops.add(Events::new(&*stream, edges)) {
            self.with_client(|_, _| Err(error.into()));
        }
        self.watched = Some(stream);
        Ok(())
    }
}

impl MutEventSubscriber for Gdb {
    fn init(&mut self, ops: &mut EventOps) {
        for fd in self
            .socket
            .descriptors()
            .into_iter()
            .chain([self.timer.as_raw_fd()])
        {
            if let Err(error) =
                ops.add(Events::new_raw(fd, EventSet::IN | EventSet::EDGE_TRIGGERED))
            {
                log::warn(format_args!("gdb's socket cannot be watched: {error}"));
            }
        }
    }

    fn process(&mut self, _: Events, ops: &mut EventOps) {
        if self
            .machine
            .borrow()
            .status()
            .check_idle(&[Busy::Resetting, Busy::Held])
            .is_err()
        {
            // gdb waits until the snapshot or the dump is written.
            return self.wake_at(Instant::now() + STEP_POLL);
        }
        let has_read = self.with_client(Client::serve);
        if let Some(stream) = self.watched.take_if(|_| self.client.is_none()) {
            // It fails only if it was never watched.
            let _ = ops.remove(Events::empty(&*stream));
        }
        // The protocol has no way to tell gdb why.
        let refuse = |reason: String| log::warn(format_args!("turned gdb away: {reason}"));
        let newcomer = self.socket.accept(|_, reason| refuse(reason));
        // There may be more to accept or to read, of which no edge will tell.
        let next = (has_read || newcomer.is_some()).then(Instant::now);
        if let Some(Err(error)) = newcomer.map(|stream| self.attach(stream, ops)) {
            refuse(error.to_string());
        }
        if let Some(time) = next.or_else(|| self.client.as_ref()?.deadline()) {
            self.wake_at(time);
        }
    }
}
