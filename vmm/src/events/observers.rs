//! Passes on the entry and the end of each SSE event, on the thread where it happens.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use vsbi::sse::Notice;

use super::queue::{EventQueue, VmEvent};
use super::trace::Trace;
use crate::sys::sync::lock;

type Laps = Mutex<Vec<(Notice, Instant)>>;

pub struct Observers {
    pub trace: Option<Trace>,
    queue: Arc<EventQueue>,
    watchers: AtomicUsize,
    stopwatches: Mutex<Vec<Weak<Laps>>>,
}

impl Observers {
    pub fn new(queue: Arc<EventQueue>, trace: Option<Trace>) -> Self {
        Self {
            trace,
            queue,
            watchers: AtomicUsize::new(0),
            stopwatches: Mutex::default(),
        }
    }

    /// Has a [`VmEvent::Ended`] sent for every occurrence while the guard lives. Take it before raising.
    pub fn watch(self: &Arc<Self>) -> Watch {
        self.watchers.fetch_add(1, Ordering::SeqCst);
        Watch(self.clone())
    }

    /// The same, and times each occurrence with no queue's delay in it. Read it at each `Ended`.
    pub fn stopwatch(self: &Arc<Self>) -> Stopwatch {
        let (laps, mut all) = (Arc::default(), lock(&self.stopwatches));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&laps));
        Stopwatch {
            laps,
            _watch: self.watch(),
        }
    }

    pub fn notify(&self, notice: Notice) {
        if let Some(trace) = &self.trace {
            trace.notice(notice);
        }
        if self.watchers.load(Ordering::SeqCst) == 0 {
            return;
        }
        for laps in lock(&self.stopwatches).iter().filter_map(Weak::upgrade) {
            let now = Instant::now();
            lock(&laps).push((notice, now));
        }
        if let Notice::Ended { ticket, outcome } = notice {
            self.queue.send(VmEvent::Ended(ticket, outcome));
        }
    }
}

pub struct Watch(Arc<Observers>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.watchers.fetch_sub(1, Ordering::SeqCst);
    }
}

pub struct Stopwatch {
    laps: Arc<Laps>,
    _watch: Watch,
}

impl Stopwatch {
    /// What has happened to any occurrence since the last call, and when.
    pub fn read(&self) -> Vec<(Notice, Instant)> {
        std::mem::take(&mut lock(&self.laps))
    }
}
