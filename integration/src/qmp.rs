//! A small QMP client, which shares no code with the VMM's.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::{eventually, patience};

/// An error reply.
#[derive(Debug, PartialEq, Eq)]
pub struct QmpError {
    pub class: String,
    pub desc: String,
}

/// One connection to a control socket.
pub struct Qmp {
    socket: BufReader<UnixStream>,
    /// What the server said first.
    pub greeting: Value,
    /// Events that arrived while we waited for something else.
    pub events: VecDeque<Value>,
}

impl Qmp {
    /// Connects once `socket` is there, and negotiates capabilities.
    #[track_caller]
    pub fn connect(socket: impl AsRef<Path>) -> Self {
        let mut stream = None;
        eventually("the control socket accepts", || {
            stream = UnixStream::connect(&socket).ok();
            stream.is_some()
        });
        Self::greeted(stream.unwrap()).negotiated()
    }

    /// Reads the greeting from `stream`, and no more.
    #[track_caller]
    pub fn greeted(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(patience())).unwrap();
        stream.set_write_timeout(Some(patience())).unwrap();
        let mut qmp = Self {
            socket: BufReader::new(stream),
            greeting: Value::Null,
            events: VecDeque::new(),
        };
        qmp.greeting = qmp.receive().expect("the server sent no greeting");
        qmp
    }

    /// Leaves the negotiation mode.
    #[track_caller]
    pub fn negotiated(mut self) -> Self {
        self.call("qmp_capabilities", json!({}));
        self
    }

    /// Runs a command that must succeed, and returns its result.
    #[track_caller]
    pub fn call(&mut self, command: &str, arguments: Value) -> Value {
        match self.try_call(command, arguments) {
            Ok(result) => result,
            Err(error) => panic!("{command} failed: {error:?}"),
        }
    }

    /// Runs a command.
    #[track_caller]
    pub fn try_call(&mut self, command: &str, arguments: Value) -> Result<Value, QmpError> {
        self.send(format!(
            "{}\n",
            json!({"execute": command, "arguments": arguments})
        ));
        self.result()
    }

    /// Runs a command, such as `getfd`, with a descriptor attached.
    #[track_caller]
    pub fn call_with_fd(
        &mut self,
        command: &str,
        arguments: Value,
        file: impl AsFd,
    ) -> Result<Value, QmpError> {
        let message = json!({"execute": command, "arguments": arguments}).to_string();
        let fd = file.as_fd().as_raw_fd();
        let sent = self.stream().send_with_fd(message.as_bytes(), fd);
        assert_eq!(sent.unwrap(), message.len());
        self.result()
    }

    /// The connection itself.
    pub fn stream(&self) -> &UnixStream {
        self.socket.get_ref()
    }

    /// Sends bytes as they are.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream().write_all(bytes.as_ref()).unwrap();
    }

    /// The next message of any kind, or `None` once the server has hung up.
    #[track_caller]
    pub fn receive(&mut self) -> Option<Value> {
        let mut line = String::new();
        match self.socket.read_line(&mut line) {
            Ok(0) => None,
            Ok(_) => Some(serde_json::from_str(&line).expect(&line)),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => None,
            Err(error) => panic!("the server sent nothing: {error}"),
        }
    }

    /// The next message that is no event, whole.
    #[track_caller]
    pub fn reply(&mut self) -> Value {
        loop {
            let message = self.receive().expect("the server hung up");
            if message.get("event").is_none() {
                return message;
            }
            self.events.push_back(message);
        }
    }

    /// The result or the error in the next reply.
    #[track_caller]
    pub fn result(&mut self) -> Result<Value, QmpError> {
        let mut reply = self.reply();
        if let Some(result) = reply.get_mut("return") {
            return Ok(result.take());
        }
        let field = |name| reply["error"][name].as_str().map(str::to_owned);
        match (field("class"), field("desc")) {
            (Some(class), Some(desc)) => Err(QmpError { class, desc }),
            _ => panic!("neither a result nor an error: {reply}"),
        }
    }

    /// Takes the oldest event called `name`, waiting for one if need be.
    #[track_caller]
    pub fn event(&mut self, name: &str) -> Value {
        loop {
            if let Some(index) = self.events.iter().position(|e| e["event"] == name) {
                return self.events.remove(index).unwrap();
            }
            let Some(event) = self.receive() else {
                panic!("the server hung up with no {name} event");
            };
            assert!(event.get("event").is_some(), "a stray reply: {event}");
            self.events.push_back(event);
        }
    }
}
