//! The thread that waits for a disk, so that nothing else has to.
//!
//! It never touches guest memory while it waits: data passes through a buffer of its own. That
//! lets a pause or a reset take effect at once, with a system call still in flight.

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, Thread};
use std::{io, mem};

use super::Block;
use super::disk::Disk;
use crate::devices::virtio::Mmio;
use crate::sync::lock;

/// One thing to wait for. Reads and writes give an offset, and use the worker's buffer.
#[derive(Clone, Copy)]
pub enum Job {
    Read(u64),
    Write(u64),
    Flush,
    /// Nothing: the caller has had its share of time, and the worker takes over.
    Yield,
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Queued(Job),
    Running,
    /// Running, for a request that a reset has since taken away.
    Abandoned,
    Finished(Job, io::Result<()>),
}

pub struct Worker {
    device: Weak<Mutex<Mmio<Block>>>,
    disk: Arc<Disk>,
    thread: Option<Thread>,
    stage: Stage,
    /// The first `len` bytes are the job's data.
    buffer: Vec<u8>,
    len: usize,
}

impl Worker {
    pub fn new(device: Weak<Mutex<Mmio<Block>>>, disk: Arc<Disk>) -> Self {
        Self {
            device,
            disk,
            thread: None,
            stage: Stage::Idle,
            buffer: Vec::new(),
            len: 0,
        }
    }

    /// While this holds, nothing else may touch the disk, or writes could change places.
    pub fn is_busy(&self) -> bool {
        !matches!(self.stage, Stage::Idle | Stage::Finished(..))
    }

    /// Sizes the next job's data.
    pub fn reserve(&mut self, len: usize) -> &mut [u8] {
        self.buffer.resize(self.buffer.len().max(len), 0);
        self.len = len;
        &mut self.buffer[..len]
    }

    /// The data of the job that has finished.
    pub fn data(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Starts a job. When it has finished, the device is served again.
    pub fn start(&mut self, job: Job) -> io::Result<()> {
        if let Some(thread) = &self.thread {
            thread.unpark();
        } else {
            let (device, disk) = (self.device.clone(), self.disk.clone());
            let handle = thread::Builder::new()
                .name("disk".into())
                .spawn(move || run(&device, &disk))?;
            self.thread = Some(handle.thread().clone());
        }
        self.stage = Stage::Queued(job);
        Ok(())
    }

    /// The outcome of the last job, once. The worker must not be busy.
    pub fn collect(&mut self) -> Option<(Job, io::Result<()>)> {
        match mem::take(&mut self.stage) {
            Stage::Finished(job, result) => Some((job, result)),
            _ => None,
        }
    }

    pub fn abandon(&mut self) {
        let running = matches!(self.stage, Stage::Running | Stage::Abandoned);
        self.stage = if running {
            Stage::Abandoned
        } else {
            Stage::Idle
        };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.thread.iter().for_each(Thread::unpark);
    }
}

fn run(device: &Weak<Mutex<Mmio<Block>>>, disk: &Disk) {
    while let Some(device) = device.upgrade() {
        let mut mmio = lock(&device);
        while let worker = &mut mmio.device.worker
            && let Stage::Queued(job) = worker.stage
        {
            worker.stage = Stage::Running;
            let (mut buffer, len) = (mem::take(&mut worker.buffer), worker.len);
            drop(mmio);
            let result = match job {
                Job::Read(offset) => disk.read(offset, &mut buffer[..len]),
                Job::Write(offset) => disk.write(offset, &buffer[..len]),
                Job::Flush => disk.flush(),
                Job::Yield => Ok(()),
            };
            mmio = lock(&device);
            let worker = &mut mmio.device.worker;
            worker.buffer = buffer;
            worker.stage = match worker.stage {
                Stage::Running => Stage::Finished(job, result),
                _ => Stage::Idle,
            };
            mmio.serve(0);
        }
        drop(mmio);
        drop(device);
        thread::park();
    }
}
