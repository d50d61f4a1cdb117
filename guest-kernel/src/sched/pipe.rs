//! Blocking pipes.

use alloc::collections::VecDeque;
use alloc::sync::Arc;

use super::WaitQueue;
use crate::sync::SpinLock;

pub struct Pipe {
    state: SpinLock<State>,
    readers: WaitQueue,
    writers: WaitQueue,
}

#[derive(Default)]
struct State {
    bytes: VecDeque<u8>,
    written: u64,
    closed: bool,
}

impl Pipe {
    pub const CAPACITY: usize = 1024;

    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            state: SpinLock::new(State::default()),
            readers: WaitQueue::new(),
            writers: WaitQueue::new(),
        })
    }

    /// Waits for room, and writes up to [`Self::CAPACITY`] bytes in one piece. Returns how many,
    /// which is zero once the pipe is closed.
    pub fn write(&self, bytes: &[u8]) -> usize {
        let bytes = &bytes[..bytes.len().min(Self::CAPACITY)];
        let mut count = 0;
        self.writers.wait_until(|| {
            let mut state = self.state.lock();
            let fits = state.bytes.len() + bytes.len() <= Self::CAPACITY;
            if fits && !state.closed {
                state.bytes.extend(bytes);
                state.written += bytes.len() as u64;
                count = bytes.len();
            }
            fits || state.closed
        });
        self.readers.wake_all();
        count
    }

    /// Waits for bytes, and returns how many it read: zero once the pipe is closed and empty.
    pub fn read(&self, buffer: &mut [u8]) -> usize {
        let mut count = 0;
        self.readers.wait_until(|| {
            let mut state = self.state.lock();
            let (front, _) = state.bytes.as_slices();
            count = front.len().min(buffer.len());
            buffer[..count].copy_from_slice(&front[..count]);
            state.bytes.drain(..count);
            count > 0 || state.closed || buffer.is_empty()
        });
        self.writers.wake_all();
        count
    }

    pub fn close(&self) {
        self.state.lock().closed = true;
        self.readers.wake_all();
        self.writers.wake_all();
    }

    /// How many bytes have ever gone in.
    pub fn written(&self) -> u64 {
        self.state.lock().written
    }
}
