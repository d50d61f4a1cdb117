//! The block device (virtio 1.2, section 5.2).
//!
//! What the host's page cache can serve is done at once, by the vCPU that asked, straight to or
//! from guest memory. That saves two thread switches. All else goes to the [`Worker`].

mod disk;
mod drain;
mod stamp;
mod worker;

use std::io::ErrorKind::{InvalidInput, Unsupported};
use std::sync::Arc;
use std::thread::Thread;
use std::{io, mem};

use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_ID_BYTES,
    VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP, VIRTIO_BLK_T_FLUSH,
    VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;

use self::disk::Disk;
pub use self::disk::DiskError;
pub use self::drain::Drain;
pub use self::stamp::{Comparison, DiskHandle, Stamp};
use self::worker::{Job, Worker};
use super::device::VirtioInterrupt;
use super::ring::{self, Ring};
use super::{Device, DeviceInfo, Fault, Slot, Virtio, mask};
use crate::config::DiskConfig;
use crate::memory::GuestRam;
use crate::sys::log::FaultLog;

const SECTOR: u64 = 512;
/// The bytes moved in one turn with the device locked: some tens of microseconds' worth.
const TURN: usize = 256 << 10;
/// What a request costs of a turn, apart from its data.
const OVERHEAD: usize = 2 << 10;
/// The most that the worker writes at once from guest memory, and so that a reset waits for.
const WRITE_CHUNK: usize = 1 << 20;
/// Writes up to this size go through a copy, which costs little beside waking the worker.
const COPIED: usize = 4 << 10;

/// Tells whether all that has been read from guest memory so far can be trusted. A disk that has
/// one copies each write, and then asks. On a no, the request starts over at the next resume.
pub type WriteCheck = Arc<dyn Fn() -> bool + Send + Sync>;

pub struct Block {
    disk: Arc<Disk>,
    index: usize,
    worker: Worker,
    /// Lent to the worker for each read, and each write that is copied.
    bounce: Vec<u8>,
    write_check: Option<WriteCheck>,
    /// The oldest request, if it has been started.
    request: Option<Request>,
    /// A driver that cannot ask for a flush is owed one with each write.
    write_through: bool,
    /// Whether reads, and writes, can be tried without the risk of waiting.
    try_nowait: [bool; 2],
    /// How many writes have been started. A reset does not clear it.
    writes: u64,
}

/// What remains of a request. Its buffers are in the ring.
struct Request {
    write: bool,
    offset: u64,
    left: usize,
    flush: bool,
    status: u32,
    /// The size of all its writable buffers.
    reply_len: usize,
}

impl Block {
    pub fn attach(
        option: &DiskConfig,
        index: usize,
        memory: &GuestRam,
        interrupt: Arc<dyn VirtioInterrupt>,
        drain: &Arc<Drain>,
    ) -> Result<Arc<Slot<Self>>, DiskError> {
        let disk = Arc::new(Disk::open(option)?);
        // capacity, size_max and seg_max. The header and the status take a descriptor each.
        let segments = u32::from(ring::SIZE - 2).to_le_bytes();
        let capacity = disk.len.div_ceil(SECTOR).to_le_bytes();
        let config = [&capacity[..], &[0; 4], &segments].concat();
        let features = mask(&[VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_SEG_MAX])
            | u64::from(disk.read_only) << VIRTIO_BLK_F_RO;
        let info = DeviceInfo {
            id: VIRTIO_ID_BLOCK,
            features,
            queues: 1,
            config,
        };
        // Even with RWF_NOWAIT, a write waits for a frozen file system.
        let try_nowait = [true, disk.in_memory];
        Ok(Arc::new_cyclic(|this| {
            let worker = Worker::new(this.clone(), disk.clone(), drain.clone());
            let block = Self {
                disk,
                index,
                worker,
                bounce: Vec::new(),
                write_check: None,
                request: None,
                write_through: true,
                try_nowait,
                writes: 0,
            };
            let name = format!("the disk {:?}", option.path);
            Slot::new(Virtio::new(name, info, block, memory, interrupt))
        }))
    }

    fn parse(&mut self, ring: &mut Ring) -> Result<Request, Fault> {
        let mut header = [0; 16];
        let reply_len = ring.writable.len();
        if ring.readable.read(&mut header) < header.len() || reply_len == 0 {
            return Err(Fault::Protocol(
                "a request lacks its header or its status byte",
            ));
        }
        let kind = u32::from_le_bytes(header.as_chunks().0[0]);
        let offset = u64::from_le_bytes(header.as_chunks().0[1]).saturating_mul(SECTOR);
        let write = kind == VIRTIO_BLK_T_OUT;
        let mut request = Request {
            write,
            offset,
            left: 0,
            flush: false,
            status: VIRTIO_BLK_S_OK,
            reply_len,
        };
        match kind {
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT => {
                let len = if write {
                    ring.readable.len()
                } else {
                    reply_len - 1
                };
                let inside =
                    offset.saturating_add(len as u64) <= self.disk.len.next_multiple_of(SECTOR);
                if inside && (len as u64).is_multiple_of(SECTOR) && !(write && self.disk.read_only)
                {
                    (request.left, request.flush) = (len, write && self.write_through);
                    self.writes += u64::from(write);
                } else {
                    request.status = VIRTIO_BLK_S_IOERR;
                }
            }
            VIRTIO_BLK_T_FLUSH => request.flush = !self.disk.read_only,
            VIRTIO_BLK_T_GET_ID => {
                let width = VIRTIO_BLK_ID_BYTES as usize;
                let id = format!("{:\0<width$}", format!("disk{}", self.index));
                ring.writable
                    .write(&id.as_bytes()[..width.min(reply_len - 1)]);
            }
            _ => request.status = VIRTIO_BLK_S_UNSUPP,
        }
        Ok(request)
    }

    /// Takes a request as far as it goes without waiting, and returns what it must wait for.
    fn advance(&mut self, request: &mut Request, ring: &mut Ring, turn: &mut usize) -> Option<Job> {
        let buffers = if request.write {
            &mut ring.readable
        } else {
            &mut ring.writable
        };
        let try_nowait = &mut self.try_nowait[usize::from(request.write)];
        let is_checked = request.write && self.write_check.is_some();
        while request.left > 0 && *try_nowait && !is_checked && *turn > 0 {
            let (write, offset, len) = (request.write, request.offset, request.left.min(TURN));
            match self.disk.transfer_now(write, offset, buffers, len) {
                Ok(0) => break,
                Ok(count) => {
                    request.moved(count);
                    *turn = turn.saturating_sub(count);
                }
                // A true error will come again on the slow path, which reports it.
                Err(error) => {
                    *try_nowait = !matches!(error.kind(), Unsupported | InvalidInput);
                    break;
                }
            }
        }
        if *turn == 0 && *try_nowait && request.left > 0 {
            Some(Job::Yield)
        } else if request.left == 0 {
            request.flush.then_some(Job::Flush)
        } else if request.write && request.left > COPIED && !is_checked {
            let extent = (request.offset, request.left.min(WRITE_CHUNK));
            Some(Job::WriteDirect(extent, buffers.clone()))
        } else {
            let (offset, len) = (request.offset, request.left.min(TURN));
            let mut bounce = mem::take(&mut self.bounce);
            bounce.resize(bounce.len().max(len), 0);
            Some(if request.write {
                buffers.read(&mut bounce[..len]);
                Job::Write((offset, len), bounce)
            } else {
                Job::Read((offset, len), bounce)
            })
        }
    }

    /// Applies what the worker has done to the request that was waiting for it.
    fn collect(&mut self, ring: &mut Ring, log: &FaultLog) {
        let Some((job, result)) = self.worker.collect() else {
            return;
        };
        match (&mut self.request, result) {
            (Some(request), Ok(count)) => {
                request.moved(count);
                match job {
                    Job::Read(_, into) => {
                        ring.writable.write(&into[..count]);
                        self.bounce = into;
                    }
                    Job::Write(_, from) => self.bounce = from,
                    Job::WriteDirect(..) => ring.readable.skip(count),
                    Job::Flush => request.flush = false,
                    Job::Yield => {}
                }
            }
            (Some(request), Err(error)) => request.fail(&error, log),
            (None, _) => {}
        }
    }
}

impl Virtio<Block> {
    pub fn check_writes(&mut self, check: Option<WriteCheck>) {
        self.device.write_check = check;
    }
}

impl Request {
    fn moved(&mut self, count: usize) {
        self.offset += count as u64;
        self.left -= count;
    }

    fn fail(&mut self, error: &io::Error, log: &FaultLog) {
        log.report(format_args!("the guest gets an I/O error: {error}"));
        (self.status, self.left, self.flush) = (VIRTIO_BLK_S_IOERR, 0, false);
    }
}

impl Device for Block {
    fn activate(&mut self, features: u64, _: &FaultLog) {
        self.write_through = features & mask(&[VIRTIO_BLK_F_FLUSH]) == 0;
    }

    fn serve(&mut self, queue: usize, rings: &mut [Ring], log: &FaultLog) -> Result<(), Fault> {
        if self.worker.is_busy() {
            return Ok(());
        }
        let ring = &mut rings[queue];
        self.collect(ring, log);
        let mut turn = TURN;
        loop {
            let mut request = match self.request.take() {
                Some(request) => request,
                None if ring.peek()? => self.parse(ring)?,
                None => return Ok(()),
            };
            let job = if turn == 0 {
                Some(Job::Yield)
            } else {
                self.advance(&mut request, ring, &mut turn)
            };
            if let (Some(Job::Write(..)), Some(check)) = (&job, &self.write_check)
                && !check()
            {
                return Ok(());
            }
            match job.map(|job| self.worker.start(job)) {
                Some(Ok(())) => {
                    self.request = Some(request);
                    return Ok(());
                }
                Some(Err(error)) => request.fail(&error, log),
                None => {}
            }
            // The length may count only bytes that were written, from the first on (2.7.8.2).
            let gap = ring.writable.len() - 1;
            let written = request.reply_len - if gap == 0 { 0 } else { gap + 1 };
            ring.writable.skip(gap);
            ring.writable.write(&request.status.to_le_bytes()[..1]);
            ring.complete(written)?;
            turn = turn.saturating_sub(OVERHEAD);
        }
    }

    fn reset(&mut self) {
        self.request = None;
        self.worker.abandon();
    }

    fn thread_to_wake(&mut self) -> Option<Thread> {
        self.worker.thread_to_wake()
    }
}
