//! The client that the command line uses.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::Error;

/// The longest line taken from a server.
const MAX_LINE: u64 = 64 << 20;
/// How long to wait for a socket to appear, as after `hartbreak run ... &` in a script.
const START_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a program may take to greet before we conclude that it does not speak QMP.
const GREETING_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("cannot connect to {0:?}: {1}; is a VM running with --qmp at that path, as this user?")]
    Connect(PathBuf, io::Error),
    #[error(
        "the program at {0:?} sent no QMP greeting; give the path that `hartbreak run --qmp` was given"
    )]
    NoGreeting(PathBuf),
    #[error("the VM closed the control socket before it replied")]
    Closed,
    #[error("the control socket failed: {0}")]
    Io(#[from] io::Error),
    #[error("the reply is not what Hartbreak sends: {0}")]
    Garbled(#[from] serde_json::Error),
    #[error(transparent)]
    Refused(#[from] Error),
}

/// A connection that has negotiated, and runs one command at a time.
#[derive(Debug)]
pub struct Client {
    stream: BufReader<UnixStream>,
}

impl Client {
    pub fn connect(path: &Path) -> Result<Self, ClientError> {
        let began = Instant::now();
        let stream = loop {
            let error = match UnixStream::connect(path) {
                Ok(stream) => break stream,
                Err(error) => error,
            };
            let absent = matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            );
            if !absent || began.elapsed() > START_TIMEOUT {
                return Err(ClientError::Connect(path.into(), error));
            }
            std::thread::sleep(START_TIMEOUT / 50);
        };
        stream.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let mut client = Self {
            stream: BufReader::new(stream),
        };
        match client.receive() {
            Ok(greeting) if greeting.get("QMP").is_some() => {}
            Err(error @ (ClientError::Refused(_) | ClientError::Closed)) => return Err(error),
            _ => return Err(ClientError::NoGreeting(path.into())),
        }
        client.stream.get_ref().set_read_timeout(None)?;
        client.run("qmp_capabilities")?;
        Ok(client)
    }

    /// Runs a command that takes and returns nothing.
    pub fn run(&mut self, name: &str) -> Result<(), ClientError> {
        self.query::<Value>(name).map(drop)
    }

    /// Runs a command that takes nothing.
    pub fn query<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, ClientError> {
        self.execute(name, json!({}))
    }

    pub fn execute<T: DeserializeOwned>(
        &mut self,
        name: &str,
        arguments: impl Serialize,
    ) -> Result<T, ClientError> {
        self.execute_watching(name, arguments, |_| {})
    }

    /// Runs a command, and shows `on_event` the events that come before its reply.
    pub fn execute_watching<T: DeserializeOwned>(
        &mut self,
        name: &str,
        arguments: impl Serialize,
        on_event: impl FnMut(&Value),
    ) -> Result<T, ClientError> {
        self.stream
            .get_ref()
            .write_all(&request(name, arguments)?)?;
        self.reply(on_event)
    }

    /// Gives the VM a descriptor, which a later command can take by `name`.
    pub fn pass_descriptor(
        &mut self,
        name: &str,
        descriptor: BorrowedFd,
    ) -> Result<(), ClientError> {
        let text = request("getfd", json!({"fdname": name}))?;
        let mut stream = self.stream.get_ref();
        let sent = stream
            .send_with_fd(&text[..], descriptor.as_raw_fd())
            .map_err(io::Error::from)?;
        stream.write_all(&text[sent..])?;
        self.reply::<Value>(|_| {}).map(drop)
    }

    fn reply<T: DeserializeOwned>(
        &mut self,
        mut on_event: impl FnMut(&Value),
    ) -> Result<T, ClientError> {
        loop {
            let mut message = self.receive()?;
            match message.get_mut("return") {
                Some(value) => return Ok(serde_json::from_value(value.take())?),
                None => on_event(&message),
            }
        }
    }

    fn receive(&mut self) -> Result<Value, ClientError> {
        let mut line = Vec::new();
        let mut limited = self.stream.by_ref().take(MAX_LINE);
        match limited.read_until(b'\n', &mut line) {
            Ok(0) => return Err(ClientError::Closed),
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                return Err(ClientError::Closed);
            }
            read => read?,
        };
        let mut message: Value = serde_json::from_slice(&line)?;
        match message.get_mut("error") {
            Some(error) => Err(serde_json::from_value::<Error>(error.take())?.into()),
            None => Ok(message),
        }
    }
}

fn request(name: &str, arguments: impl Serialize) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&json!({"execute": name, "arguments": serde_json::to_value(arguments)?}))
}
