//! The server: accepts clients, negotiates with them, and hands out their commands in turn.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};

use event_manager::{EventOps, EventSet, Events, MutEventSubscriber};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connection::Connection;
use super::message::{self, Command, Error};
use crate::sys::socket::Socket;

/// How many clients may be connected at once.
const MAX_CLIENTS: usize = 64;

/// Who sent a command, and so where its reply goes. Each must be given to [`Server::reply`].
#[derive(Debug)]
pub struct Caller {
    client: u64,
    id: Option<Value>,
}

#[derive(Debug)]
pub struct Request {
    pub caller: Caller,
    pub command: Command,
}

/// Never blocks. After each turn of the event loop, serve [`Server::requests`] and then call
/// [`Server::watch`].
#[derive(Debug)]
pub struct Server {
    socket: Socket,
    clients: BTreeMap<u64, Connection>,
    accepted: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Capabilities {
    #[serde(default)]
    enable: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DescriptorName {
    fdname: String,
}

impl Server {
    /// The commands that concern only the connection, and are answered here.
    pub const COMMANDS: [&str; 3] = ["qmp_capabilities", "getfd", "closefd"];

    pub fn new(socket: Socket) -> Self {
        Self {
            socket,
            clients: BTreeMap::new(),
            accepted: 0,
        }
    }

    /// The next command of each client that has one: no client can crowd out another.
    pub fn requests(&mut self) -> Vec<Request> {
        let next = |(&client, connection): (_, &mut Connection)| {
            let (id, command) = match connection.next_message()? {
                Ok(text) => Command::parse(&text),
                Err(error) => (None, Err(error)),
            };
            let result = match command.and_then(|command| answer_or_pass_on(connection, command)) {
                Ok(Some(command)) => {
                    connection.busy = true;
                    return Some(Request {
                        caller: Caller { client, id },
                        command,
                    });
                }
                Ok(None) => Ok(json!({})),
                Err(error) => Err(error),
            };
            connection.send(&message::reply(id, result));
            None
        };
        self.clients.iter_mut().filter_map(next).collect()
    }

    /// Whether more commands may be buffered, so that the event loop must not sleep.
    pub fn has_work(&self) -> bool {
        self.clients.values().any(Connection::has_work)
    }

    pub fn reply(&mut self, caller: Caller, result: Result<impl Serialize, Error>) {
        if let Some(connection) = self.clients.get_mut(&caller.client) {
            connection.busy = false;
            connection.send(&message::reply(caller.id, result));
        }
    }

    /// Whether anybody is left to read the reply.
    pub fn is_listening(&self, caller: &Caller) -> bool {
        self.clients
            .get(&caller.client)
            .is_some_and(|connection| !connection.is_gone())
    }

    /// Takes a descriptor that the caller named with `getfd`.
    pub fn take_descriptor(&mut self, caller: &Caller, name: &str) -> Result<OwnedFd, Error> {
        let connection = self.clients.get_mut(&caller.client);
        connection
            .ok_or_else(|| Error::new("the client has left"))?
            .take_descriptor(name)
    }

    /// Tells one client, whose command is in progress.
    pub fn tell(&mut self, caller: &Caller, name: &str, data: Value) {
        if let Some(connection) = self.clients.get_mut(&caller.client) {
            connection.send(&message::event(name, Some(data)));
            connection.drop_if_stuck();
        }
    }

    /// Tells every client that has negotiated.
    pub fn emit(&mut self, name: &str, data: Option<Value>) {
        let event = message::event(name, data);
        for connection in self
            .clients
            .values_mut()
            .filter(|connection| connection.negotiated)
        {
            connection.send(&event);
            if connection.drop_if_stuck() {
                crate::sys::log::warn(
                    "disconnected a QMP client that had stopped reading its events",
                );
            }
        }
    }

    /// Brings epoll up to date with what each client waits for, and closes those that are done.
    pub fn watch(&mut self, ops: &mut EventOps) {
        self.clients.retain(|_, connection| {
            let finished = connection.is_finished();
            let wanted = connection.interest().filter(|_| !finished);
            let events = |set| Events::new(&connection.stream, set);
            let result = match (connection.watched, wanted) {
                (old, new) if old == new => Ok(()),
                (Some(_), Some(new)) => ops.modify(events(new)),
                (None, Some(new)) => ops.add(events(new)),
                (_, None) => ops.remove(Events::empty(&connection.stream)),
            };
            connection.watched = wanted;
            if let Err(error) = &result {
                crate::sys::log::warn(format_args!("disconnected a QMP client: {error}"));
            }
            !finished && result.is_ok()
        });
    }

    fn accept(&mut self) {
        let refuse = |stream, reason: String| {
            Connection::new(stream).send(&message::reply::<()>(None, Err(Error::new(reason))));
        };
        let Some(stream) = self.socket.accept(refuse) else {
            return;
        };
        if self.clients.len() >= MAX_CLIENTS {
            let reason = format!("{MAX_CLIENTS} clients are connected already; close one");
            return refuse(stream, reason);
        }
        let mut connection = Connection::new(stream);
        connection.send(&message::greeting());
        self.accepted += 1;
        self.clients.insert(self.accepted, connection);
    }
}

/// Serves one of [`Server::COMMANDS`], or returns any other.
fn answer_or_pass_on(
    connection: &mut Connection,
    command: Command,
) -> Result<Option<Command>, Error> {
    match (command.name.as_str(), connection.negotiated) {
        ("qmp_capabilities", false) => {
            if let Some(name) = command.arguments::<Capabilities>()?.enable.first() {
                return Err(Error::new(format!("Capability {name:?} not available")));
            }
            connection.negotiated = true;
        }
        ("qmp_capabilities", true) => {
            return Err(Error::command_not_found(
                "Capabilities negotiation is already complete, command ignored",
            ));
        }
        (_, false) => {
            return Err(Error::command_not_found(
                "Expecting capabilities negotiation with 'qmp_capabilities'",
            ));
        }
        ("getfd", _) => {
            connection.name_descriptor(command.arguments::<DescriptorName>()?.fdname)?
        }
        ("closefd", _) => {
            drop(connection.take_descriptor(&command.arguments::<DescriptorName>()?.fdname)?)
        }
        _ => return Ok(Some(command)),
    }
    Ok(None)
}

impl MutEventSubscriber for Server {
    fn init(&mut self, ops: &mut EventOps) {
        for fd in self.socket.descriptors() {
            let edges = Events::new_raw(fd, EventSet::IN | EventSet::EDGE_TRIGGERED);
            if let Err(error) = ops.add(edges) {
                crate::sys::log::warn(format_args!(
                    "the control socket cannot be watched: {error}"
                ));
            }
        }
    }

    fn process(&mut self, events: Events, _: &mut EventOps) {
        let mut connections = self.clients.values_mut();
        match connections.find(|connection| connection.stream.as_raw_fd() == events.fd()) {
            Some(connection) => connection.on_ready(events.event_set()),
            None => self.accept(),
        }
    }
}
