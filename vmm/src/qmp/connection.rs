//! One client's side of the server: its buffers, and the descriptors that it has passed.

use std::collections::{BTreeMap, VecDeque};
use std::io::{ErrorKind, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use event_manager::EventSet;
use serde::Serialize;
use serde_json::Serializer;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::framing::is_blank;
use super::message::Ascii;
use super::{Error, Framer};

/// A client that lets this many bytes of events pile up unread is disconnected.
const MAX_UNSENT: usize = 4 << 20;
/// How many descriptors a client may have named at once. All clients together must leave enough of
/// the usual 1,024 for a reboot.
const MAX_DESCRIPTORS: usize = 8;

#[derive(Debug)]
pub(super) struct Connection {
    pub stream: UnixStream,
    /// It has sent `qmp_capabilities`.
    pub negotiated: bool,
    /// A command of its own is in progress. Commands run in order, so the next one waits.
    pub busy: bool,
    /// What epoll is watching the stream for, if it is.
    pub watched: Option<EventSet>,
    framer: Framer,
    input: VecDeque<u8>,
    input_ended: bool,
    unsent: Vec<u8>,
    /// Nobody reads any more. What the client sent before it left is still carried out.
    gone: bool,
    passed: Option<OwnedFd>,
    descriptors: BTreeMap<String, OwnedFd>,
}

impl Connection {
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            negotiated: false,
            busy: false,
            watched: None,
            framer: Framer::default(),
            input: VecDeque::new(),
            input_ended: false,
            unsent: Vec::new(),
            gone: false,
            passed: None,
            descriptors: BTreeMap::new(),
        }
    }

    /// What to wait for; `None` when epoll should leave the stream alone. Nothing is read ahead of
    /// need, so a client that floods us or never reads is held back by its own socket.
    pub fn interest(&self) -> Option<EventSet> {
        let mut events = EventSet::empty();
        events.set(EventSet::IN, self.input.is_empty() && !self.input_ended);
        events.set(EventSet::OUT, !self.unsent.is_empty());
        (!self.gone || !events.is_empty()).then_some(events)
    }

    pub fn is_gone(&self) -> bool {
        self.gone
    }

    /// Whether [`Connection::next_message`] has something to look at.
    pub fn has_work(&self) -> bool {
        !self.busy && self.unsent.is_empty() && !self.input.is_empty()
    }

    pub fn is_finished(&self) -> bool {
        self.input_ended && self.input.is_empty() && self.unsent.is_empty() && !self.busy
    }

    pub fn on_ready(&mut self, events: EventSet) {
        if events.intersects(EventSet::HANG_UP | EventSet::ERROR) {
            self.leave();
        }
        if events.contains(EventSet::OUT) {
            self.flush();
        }
        if events.contains(EventSet::IN) {
            self.receive();
        }
    }

    fn receive(&mut self) {
        let (mut bytes, mut fds) = ([0; 4096], [-1]);
        let mut buffers = [libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        }];
        // SAFETY: the one buffer is `bytes`, which is ours and may hold anything.
        match unsafe { self.stream.recv_with_fds(&mut buffers, &mut fds) } {
            Ok((length @ 1.., descriptors)) => {
                self.input.extend(&bytes[..length]);
                if descriptors > 0 {
                    // SAFETY: the kernel has just made this descriptor for us.
                    self.passed = Some(unsafe { OwnedFd::from_raw_fd(fds[0]) });
                }
            }
            Err(error) if matches!(error.errno(), libc::EAGAIN | libc::EINTR) => {}
            Ok(_) | Err(_) => {
                // A last blank makes `next_message` look once more, and report a torn message.
                self.input.push_back(b' ');
                self.input_ended = true;
            }
        }
    }

    pub fn next_message(&mut self) -> Option<Result<Vec<u8>, Error>> {
        if !self.has_work() {
            return None;
        }
        let message =
            std::iter::from_fn(|| self.input.pop_front()).find_map(|byte| self.framer.push(byte));
        if message.is_none() {
            return self
                .input_ended
                .then(|| self.framer.finish().map(Ok))
                .flatten();
        }
        // The newline after a message must not cost a turn of the event loop.
        while !self.input_ended && self.input.pop_front_if(|byte| is_blank(*byte)).is_some() {}
        message
    }

    pub fn send(&mut self, message: &impl Serialize) {
        if self.gone {
            return;
        }
        // Writing to a vector cannot fail.
        let _ = message.serialize(&mut Serializer::with_formatter(&mut self.unsent, Ascii));
        self.unsent.extend(b"\r\n");
        self.flush();
    }

    /// Disconnects a client that has stopped reading, and says whether it did.
    pub fn drop_if_stuck(&mut self) -> bool {
        let stuck = self.unsent.len() > MAX_UNSENT;
        if stuck {
            let _ = self.stream.shutdown(std::net::Shutdown::Both);
            self.leave();
        }
        stuck
    }

    fn flush(&mut self) {
        match self.stream.write(&self.unsent) {
            Ok(written) => drop(self.unsent.drain(..written)),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(_) => self.leave(),
        }
    }

    fn leave(&mut self) {
        (self.gone, self.unsent) = (true, Vec::new());
    }

    /// `getfd`: names the descriptor that came last.
    pub fn name_descriptor(&mut self, name: String) -> Result<(), Error> {
        let passed = self.passed.take();
        let passed =
            passed.ok_or_else(|| Error::new("no file descriptor was passed with SCM_RIGHTS"))?;
        if self.descriptors.len() >= MAX_DESCRIPTORS && !self.descriptors.contains_key(&name) {
            return Err(Error::new(format!(
                "a client may hold {MAX_DESCRIPTORS} descriptors; use closefd"
            )));
        }
        self.descriptors.insert(name, passed);
        Ok(())
    }

    pub fn take_descriptor(&mut self, name: &str) -> Result<OwnedFd, Error> {
        let missing = || {
            Error::new(format!(
                "no file descriptor is named {name:?}; pass it with getfd"
            ))
        };
        self.descriptors.remove(name).ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_form_feed_is_a_stray_byte_even_right_after_a_message() {
        let mut connection = Connection::new(UnixStream::pair().unwrap().0);
        connection.input.extend(b"{}\n\x0c");
        assert!(connection.next_message().unwrap().is_ok());
        assert!(connection.next_message().unwrap().is_err());
    }

    #[test]
    fn a_client_that_never_reads_its_events_is_let_go_at_the_limit() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (mut connection, event) = (Connection::new(ours), "x".repeat(1 << 16));
        let dropped = (0..1000).position(|_| {
            connection.send(&event);
            connection.drop_if_stuck()
        });
        assert!((63..128).contains(&dropped.unwrap()), "{dropped:?}");
        assert!(connection.is_gone() && connection.unsent.capacity() == 0);
    }
}
