//! The thread that waits for a disk, so that nothing else has to.
//!
//! A pause or a reset takes effect at once, with a system call still in flight. So a read goes to a
//! buffer of ours, never to guest memory. A small write comes from such a buffer too. A large one
//! comes straight from guest memory, which a reset may give back only after the [`Drain`].

use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::{io, mem};

use super::Block;
use super::disk::Disk;
use super::drain::{Drain, Overtaken};
use crate::devices::virtio::Slot;
use crate::devices::virtio::buffers::Buffers;

/// An offset on the disk, and a length.
type Extent = (u64, usize);

/// One thing to wait for.
pub enum Job {
    /// Fills the start of the buffer.
    Read(Extent, Vec<u8>),
    Write(Extent, Vec<u8>),
    /// Writes guest memory, perhaps less than the extent.
    WriteDirect(Extent, Buffers),
    Flush,
    /// Nothing: the caller has had its share of time, and the worker takes over.
    Yield,
}

impl Job {
    /// Returns how many bytes of a request it has moved.
    fn run(&mut self, disk: &Disk) -> io::Result<usize> {
        match self {
            Self::Read((offset, len), into) => disk.read(*offset, &mut into[..*len]).map(|()| *len),
            Self::Write((offset, len), from) => disk.write(*offset, &from[..*len]).map(|()| *len),
            Self::WriteDirect((offset, len), from) => disk.write_from(*offset, from, *len),
            Self::Flush => disk.flush().map(|()| 0),
            Self::Yield => Ok(0),
        }
    }
}

#[derive(Default)]
enum Stage {
    #[default]
    Idle,
    Queued(Job),
    /// The thread has the job, which may be a [`Job::WriteDirect`].
    Running {
        is_direct: bool,
    },
    /// Running, for a request that a reset has since taken away.
    Abandoned {
        _write: Option<Overtaken>,
    },
    Finished(Job, io::Result<usize>),
}

pub struct Worker {
    device: Weak<Slot<Block>>,
    disk: Arc<Disk>,
    drain: Arc<Drain>,
    thread: Option<Thread>,
    /// The thread has a job that it does not know of.
    unaware: bool,
    stage: Stage,
}

impl Worker {
    pub fn new(device: Weak<Slot<Block>>, disk: Arc<Disk>, drain: Arc<Drain>) -> Self {
        Self {
            device,
            disk,
            drain,
            thread: None,
            unaware: false,
            stage: Stage::Idle,
        }
    }

    /// While this holds, nothing else may touch the disk, or writes could change places.
    pub fn is_busy(&self) -> bool {
        !matches!(self.stage, Stage::Idle | Stage::Finished(..))
    }

    /// Starts a job. When it has finished, the device is served again.
    pub fn start(&mut self, job: Job) -> io::Result<()> {
        if self.thread.is_none() {
            let (device, disk) = (self.device.clone(), self.disk.clone());
            self.thread = Some(crate::sys::sync::spawn("disk", move || {
                run(&device, &disk)
            })?);
        }
        (self.stage, self.unaware) = (Stage::Queued(job), true);
        Ok(())
    }

    pub fn thread_to_wake(&mut self) -> Option<Thread> {
        mem::take(&mut self.unaware).then(|| self.thread.clone())?
    }

    /// The outcome of the last job, once. The worker must not be busy.
    pub fn collect(&mut self) -> Option<(Job, io::Result<usize>)> {
        match mem::take(&mut self.stage) {
            Stage::Finished(job, result) => Some((job, result)),
            _ => None,
        }
    }

    /// Call it before the guest can reuse the request's buffers.
    pub fn abandon(&mut self) {
        self.stage = match mem::take(&mut self.stage) {
            Stage::Running { is_direct } => Stage::Abandoned {
                _write: is_direct.then(|| self.drain.add()),
            },
            abandoned @ Stage::Abandoned { .. } => abandoned,
            _ => Stage::Idle,
        };
    }

    fn take_job(&mut self) -> Option<Job> {
        self.unaware = false;
        match mem::take(&mut self.stage) {
            Stage::Queued(job) => {
                let is_direct = matches!(job, Job::WriteDirect(..));
                self.stage = Stage::Running { is_direct };
                Some(job)
            }
            other => {
                self.stage = other;
                None
            }
        }
    }

    fn finish(&mut self, job: Job, result: io::Result<usize>) {
        self.stage = match mem::take(&mut self.stage) {
            Stage::Abandoned { .. } => Stage::Idle,
            _ => Stage::Finished(job, result),
        };
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.thread.iter().for_each(Thread::unpark);
    }
}

fn run(device: &Weak<Slot<Block>>, disk: &Disk) {
    while let Some(device) = device.upgrade() {
        let mut next = device.with(|virtio| virtio.device.worker.take_job());
        while let Some(mut job) = next {
            let result = job.run(disk);
            next = device.with(|virtio| {
                virtio.device.worker.finish(job, result);
                virtio.serve(0);
                virtio.device.worker.take_job()
            });
        }
        drop(device);
        thread::park();
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::GuestAddress;

    use super::*;
    use crate::arch::layout::RAM_BASE;
    use crate::devices::tests::Board;
    use crate::memory::GuestRam;

    #[test]
    fn the_drain_lasts_until_a_write_that_resets_overtake_has_ended() {
        let (board, (file, disk)) = (Board::bare(false), Disk::scratch());
        let (disk, mut from) = (Arc::new(disk), Buffers::new(GuestRam::from(&board.memory)));
        let drain = Arc::<Drain>::default();
        let mut worker = Worker::new(Weak::new(), disk.clone(), drain.clone());
        from.push(GuestAddress(RAM_BASE), 512).unwrap();
        board.put(RAM_BASE, &[1; 512]);
        let (offset, len) = (0, 512);
        worker.stage = Stage::Queued(Job::WriteDirect((offset, len), from));
        let mut job = worker.take_job().unwrap();
        for _ in 0..2 {
            worker.abandon();
            assert!(drain.is_pending());
        }
        let result = job.run(&disk);
        worker.finish(job, result);
        assert!(!drain.is_pending());
        assert_eq!(std::fs::read(file).unwrap(), [1; 512]);
        assert!(worker.collect().is_none());
    }
}
