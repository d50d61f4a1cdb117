//! gdb's socket, which never makes the event loop wait.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};

use crate::log;
use crate::qmp::Socket;

/// The most input served in one turn of the loop.
const CHUNK: usize = 4096;
/// The most replies kept for a client. gdb waits for each, and none is a hundredth of this.
const MAX_UNSENT: usize = 1 << 20;

/// Its descriptor signals whenever the listener or a connection has news.
pub struct Listener {
    socket: Socket,
    epoll: Epoll,
}

impl Listener {
    pub fn new(socket: Socket) -> io::Result<Self> {
        let epoll = Epoll::new()?;
        let listener = Self { socket, epoll };
        for fd in listener.socket.descriptors() {
            listener.watch(fd)?;
        }
        Ok(listener)
    }

    fn watch(&self, fd: RawFd) -> io::Result<()> {
        let event = EpollEvent::new(EventSet::IN | EventSet::OUT | EventSet::EDGE_TRIGGERED, 0);
        self.epoll.ctl(ControlOperation::Add, fd, event)
    }

    pub fn accept(&mut self) -> Option<Wire> {
        // Everything is tried anyway; this only makes room for the next edge.
        let _ = self.epoll.wait(0, &mut [EpollEvent::default(); 3]);
        // The protocol has no way to tell gdb why.
        let refuse = |reason: String| log::warn(format_args!("turned gdb away: {reason}"));
        let stream = self.socket.accept(|_, reason| refuse(reason))?;
        let watched = self.watch(stream.as_raw_fd());
        watched.map_err(|error| refuse(error.to_string())).ok()?;
        let outbox = Outbox::default();
        Some(Wire { stream, outbox })
    }
}

impl AsRawFd for Listener {
    fn as_raw_fd(&self) -> RawFd {
        self.epoll.as_raw_fd()
    }
}

pub struct Wire {
    stream: UnixStream,
    pub outbox: Outbox,
}

impl Wire {
    /// The next bytes, or `None` for now. There are none until the last replies have been taken,
    /// and they are empty at the end.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        let mut bytes = vec![0; CHUNK];
        let length = match self.send().and_then(|()| self.stream.read(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            result => result.unwrap_or(0),
        };
        bytes.truncate(length);
        Some(bytes)
    }

    pub fn send(&mut self) -> io::Result<()> {
        let mut unsent = self.outbox.0.borrow_mut();
        while !unsent.is_empty() {
            let sent = self.stream.write(&unsent)?;
            unsent.drain(..sent);
        }
        Ok(())
    }
}

/// Where gdbstub writes.
#[derive(Clone, Default)]
pub struct Outbox(Rc<RefCell<Vec<u8>>>);

impl gdbstub::conn::Connection for Outbox {
    type Error = &'static str;

    fn write(&mut self, byte: u8) -> Result<(), Self::Error> {
        let mut unsent = self.0.borrow_mut();
        unsent.push(byte);
        match unsent.len() {
            ..MAX_UNSENT => Ok(()),
            _ => Err("it asked for more than 1 MiB of replies at once"),
        }
    }

    fn flush(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }
}
