//! A byte sink that never blocks its writers and never drops a byte: the console and the trace.
//!
//! A vCPU must stay able to take an event while a slow reader holds up its output, so only a
//! thread of the sink's own calls `write(2)`. Writers bound the backlog by checking
//! [`Output::is_full`].

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::mem;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::sys::sync::{lock, poll, spawn, wait_while};

/// The backlog at which writers should hold off.
const FULL: usize = 256 << 10;
/// How long the thread gathers bytes after a write. A 16550 yields them one at a time, and a
/// wake-up for each would cost more than the exit that brought it.
const LINGER: Duration = Duration::from_millis(8);
/// The most that one `write(2)` is given, so that a slow reader's progress shows.
const CHUNK: usize = 16 << 10;

/// A cloneable handle on a sink.
#[derive(Clone)]
pub struct Output(Arc<Shared>);

struct Shared {
    file: File,
    state: Mutex<State>,
    changed: Condvar,
    full: AtomicBool,
    on_room: Mutex<Vec<Box<dyn Fn() + Send + Sync>>>,
}

#[derive(Default)]
struct State {
    queued: Vec<u8>,
    /// Bytes accepted and not written: those queued, those in the thread's hands, and all
    /// that came after an error.
    unwritten: usize,
    started: bool,
    asleep: bool,
    finishing: bool,
    error: Option<io::Error>,
}

impl Output {
    /// Wraps a file. No thread starts until the first byte.
    pub fn new(file: File) -> Self {
        Self(Arc::new(Shared {
            file,
            state: Mutex::default(),
            changed: Condvar::new(),
            full: AtomicBool::new(false),
            on_room: Mutex::default(),
        }))
    }

    /// Queues bytes, even when the sink is full.
    pub fn write(&self, bytes: &[u8]) {
        // The thread would sleep on, and no later write would know to wake it.
        if bytes.is_empty() {
            return;
        }
        let mut state = lock(&self.0.state);
        state.unwritten = state.unwritten.saturating_add(bytes.len());
        if !mem::replace(&mut state.started, true) {
            let shared = Arc::clone(&self.0);
            state.error = spawn("output", move || shared.drain()).err();
        }
        if state.error.is_some() {
            return;
        }
        state.queued.extend_from_slice(bytes);
        let filled = state.unwritten >= FULL && !self.0.full.swap(true, Ordering::SeqCst);
        if mem::take(&mut state.asleep) || filled {
            drop(state);
            self.0.changed.notify_all();
        }
    }

    /// Whether writers should wait for [`Output::on_room`] before they write more.
    pub fn is_full(&self) -> bool {
        self.0.full.load(Ordering::SeqCst)
    }

    /// Adds a function to call, on the sink's thread, each time the sink stops being full.
    pub fn on_room(&self, callback: Box<dyn Fn() + Send + Sync>) {
        lock(&self.0.on_room).push(callback);
    }

    /// Waits until everything is written, or the reader has taken nothing for `timeout`.
    pub fn finish(&self, timeout: Option<Duration>) -> io::Result<()> {
        let mut state = lock(&self.0.state);
        state.finishing = true;
        while state.unwritten > 0 && state.error.is_none() {
            self.0.changed.notify_all();
            let before = state.unwritten;
            let stuck = |state: &mut State| state.unwritten == before && state.error.is_none();
            state = wait_while(&self.0.changed, state, timeout, stuck);
            if stuck(&mut state) {
                let message = format!("{before} bytes were not written: the reader has stalled");
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
        }
        state.error.as_ref().map_or(Ok(()), |error| {
            let message = format!("{} bytes were not written: {error}", state.unwritten);
            Err(io::Error::new(error.kind(), message))
        })
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Output::write(self, bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Shared {
    fn drain(&self) {
        let mut batch = Vec::new();
        loop {
            let mut state = lock(&self.state);
            state.asleep = state.queued.is_empty();
            state = wait_while(&self.changed, state, None, |state| state.queued.is_empty());
            mem::swap(&mut batch, &mut state.queued);
            drop(state);
            if let Err(error) = self.write_batch(&batch) {
                // The guest runs on: `finish` reports the loss.
                self.update(|state| state.error = Some(error));
                return;
            }
            batch.clear();
            let gathering = |state: &mut State| !state.finishing && state.unwritten < FULL / 2;
            let state = lock(&self.state);
            drop(wait_while(&self.changed, state, Some(LINGER), gathering));
        }
    }

    fn write_batch(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match (&self.file).write(&bytes[..bytes.len().min(CHUNK)]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    bytes = &bytes[written..];
                    self.update(|state| state.unwritten -= written);
                }
                // Whoever shares the descriptor may have made it non-blocking.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    poll(self.file.as_fd(), rustix::event::PollFlags::OUT, true);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Records the thread's progress and tells those who wait for it.
    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let room = state.unwritten < FULL / 2 || state.error.is_some();
        let opened = room && self.full.swap(false, Ordering::SeqCst);
        if state.finishing {
            self.changed.notify_all();
        }
        drop(state);
        if opened {
            lock(&self.on_room).iter().for_each(|callback| callback());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::fd::OwnedFd;
    use std::sync::mpsc;

    use super::*;

    fn piped() -> (io::PipeReader, Output) {
        let (reader, writer) = io::pipe().unwrap();
        (reader, Output::new(OwnedFd::from(writer).into()))
    }

    #[test]
    fn a_slow_reader_fills_the_sink_and_loses_nothing() {
        let (mut reader, output) = piped();
        let (room, opened) = mpsc::channel();
        output.on_room(Box::new(move || room.send(()).unwrap()));
        let sent: Vec<u8> = (0..200_000u32).flat_map(u32::to_le_bytes).collect();
        sent.chunks(7).for_each(|chunk| output.write(chunk));
        assert!(output.is_full());
        let stalled = output.finish(Some(Duration::from_millis(20))).unwrap_err();
        assert_eq!(stalled.kind(), ErrorKind::TimedOut);

        let mut received = vec![0; sent.len()];
        reader.read_exact(&mut received).unwrap();
        assert!(received == sent);
        opened.recv().unwrap();
        assert!(!output.is_full());
        output.finish(None).unwrap();
    }

    #[test]
    fn a_write_error_is_reported_and_holds_up_nobody() {
        let output = Output::new(File::create("/dev/full").unwrap());
        output.write(&vec![0; FULL]);
        assert_eq!(
            output.finish(None).unwrap_err().kind(),
            ErrorKind::StorageFull
        );
        output.write(b"more");
        assert!(!output.is_full());
        let message = output.finish(None).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("{} bytes", FULL + 4)),
            "{message}"
        );
    }

    #[test]
    fn an_empty_write_does_not_hold_up_the_next() {
        let (reader, output) = piped();
        output.write(b"a");
        (&reader).read_exact(&mut [0]).unwrap();
        while !lock(&output.0.state).asleep {
            std::thread::sleep(LINGER);
        }
        output.write(b"");
        // Time for a thread that was woken in vain to go back to sleep.
        std::thread::sleep(4 * LINGER);
        output.write(b"b");
        assert!(poll(reader.as_fd(), rustix::event::PollFlags::IN, true));
    }
}
