//! gdb's socket, which never makes the event loop wait.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;

/// The most input served in one turn of the loop.
const CHUNK: usize = 4096;
/// The most replies kept for a client. gdb waits for each, and none is a hundredth of this.
const MAX_UNSENT: usize = 1 << 20;

pub struct Wire {
    /// Shared with the subscriber, which closes it once it has stopped watching it.
    pub stream: Rc<UnixStream>,
    pub outbox: Outbox,
}

impl Wire {
    /// The next bytes, or `None` for now. There are none until the last replies have been taken,
    /// and they are empty at the end.
    pub fn receive(&mut self) -> Option<Vec<u8>> {
        let mut bytes = vec![0; CHUNK];
        let length = match self.send().and_then(|()| (&*self.stream).read(&mut bytes)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            result => result.unwrap_or(0),
        };
        bytes.truncate(length);
        Some(bytes)
    }

    pub fn send(&mut self) -> io::Result<()> {
        let mut unsent = self.outbox.0.borrow_mut();
        while !unsent.is_empty() {
            let sent = (&*self.stream).write(&unsent)?;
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
