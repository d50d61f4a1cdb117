//! Timing occurrences on the threads where they happen, so that no queue's delay is measured.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use vsbi::sse::Notice;

use crate::sync::lock;

type Laps = Mutex<Vec<(Notice, Instant)>>;

#[derive(Default)]
pub struct Stopwatches(Mutex<Vec<Weak<Laps>>>);

impl Stopwatches {
    /// Its owner must hold a `Watch`, and read it at each `Report::Ended`, which keeps it short.
    pub fn start(&self) -> Stopwatch {
        let (laps, mut all) = (Arc::default(), lock(&self.0));
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&laps));
        Stopwatch(laps)
    }

    pub fn note(&self, notice: Notice) {
        for laps in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let now = Instant::now();
            lock(&laps).push((notice, now));
        }
    }
}

pub struct Stopwatch(Arc<Laps>);

impl Stopwatch {
    /// What has happened to any occurrence since the last call, and when.
    pub fn read(&self) -> Vec<(Notice, Instant)> {
        std::mem::take(&mut lock(&self.0))
    }
}
