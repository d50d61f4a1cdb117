//! What the user types or pipes in, held until the guest takes it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};

use crate::sys::sync::poll;
use crate::sys::terminal;

/// Ctrl-A, as in QEMU and screen.
const ESCAPE: u8 = 0x01;
/// A pipe or a file can wait, so little is read ahead of the guest.
const READ_AHEAD: usize = 4096;
/// A terminal is read far ahead, so that the escape key works behind a paste that the guest
/// ignores.
const TYPE_AHEAD: usize = 16 << 20;

/// The escape key's meaning and state, on a terminal.
pub struct Escape {
    quit: Box<dyn Fn() + Send + Sync>,
    pressed: bool,
}

#[derive(Default)]
pub struct Input {
    source: Option<File>,
    escape: Option<Escape>,
    /// The source is the user's terminal, which a shell may take away and give back.
    is_terminal: bool,
    /// Whether the source may hold bytes that no event will announce.
    unread: bool,
    pub backlog: VecDeque<u8>,
}

impl Escape {
    pub fn new(quit: Box<dyn Fn() + Send + Sync>) -> Self {
        Self {
            quit,
            pressed: false,
        }
    }

    fn filter(&mut self, byte: u8, backlog: &mut VecDeque<u8>) {
        match (std::mem::take(&mut self.pressed), byte) {
            (false, ESCAPE) => self.pressed = true,
            (true, b'x' | b'X') => (self.quit)(),
            (false, _) | (true, ESCAPE) => backlog.push_back(byte),
            (true, _) => backlog.extend([ESCAPE, byte]),
        }
    }
}

impl Input {
    pub fn new(source: File, escape: Option<Escape>) -> Self {
        Self {
            source: Some(source),
            escape,
            is_terminal: false,
            unread: true,
            backlog: VecDeque::new(),
        }
    }

    /// `source` is a copy of standard input.
    pub fn from_terminal(source: File, escape: Escape) -> io::Result<Self> {
        terminal::set_up()?;
        Ok(Self {
            is_terminal: true,
            ..Self::new(source, Some(escape))
        })
    }

    /// Call [`Input::fill`] at each edge of these.
    pub fn descriptors(&self) -> Vec<RawFd> {
        let source = self.source.as_ref().map(File::as_raw_fd);
        let timer = terminal::timer().filter(|_| self.is_terminal);
        source.into_iter().chain(timer).collect()
    }

    /// Reads what is ready. The descriptor is shared with the user's shell, so it stays
    /// blocking, and `poll` guards each read.
    pub fn fill(&mut self) {
        let Some(mut source) = self.source.as_ref() else {
            return;
        };
        // It fails if the terminal has hung up.
        if self.is_terminal && !terminal::acquire().unwrap_or(false) {
            self.unread = false;
            return;
        }
        let limit = self.escape.as_ref().map_or(READ_AHEAD, |_| TYPE_AHEAD);
        let mut buffer = [0; READ_AHEAD];
        self.unread = true;
        while self.unread && self.backlog.len() < limit {
            let ready = poll(source.as_fd(), rustix::event::PollFlags::IN, false);
            let count = match ready.then(|| source.read(&mut buffer)) {
                Some(Ok(count)) => count,
                Some(Err(error)) if error.kind() == ErrorKind::Interrupted => continue,
                // A terminal that has hung up gives an error where a pipe gives its end.
                Some(Err(_)) | None => 0,
            };
            self.unread = count > 0;
            match &mut self.escape {
                Some(escape) => buffer[..count]
                    .iter()
                    .for_each(|&b| escape.filter(b, &mut self.backlog)),
                None => self.backlog.extend(&buffer[..count]),
            }
        }
    }

    pub fn pop(&mut self) -> Option<u8> {
        if self.backlog.is_empty() && self.unread {
            self.fill();
        }
        self.backlog.pop_front()
    }
}
