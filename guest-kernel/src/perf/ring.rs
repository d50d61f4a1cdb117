//! A ring of records with one writer, which may be an SSE handler, and one reader.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// A record is its length and then its words. Positions only grow.
pub struct Ring {
    words: Box<[AtomicUsize]>,
    written: AtomicUsize,
    read: AtomicUsize,
}

impl Ring {
    pub fn new(words: usize) -> Self {
        Self {
            words: (0..words.next_power_of_two()).map(|_| 0.into()).collect(),
            written: 0.into(),
            read: 0.into(),
        }
    }

    fn word(&self, position: usize) -> &AtomicUsize {
        &self.words[position & (self.words.len() - 1)]
    }

    /// Adds the whole record, or nothing if there is no room. Returns whether it did.
    pub fn push(&self, record: impl Iterator<Item = usize>) -> bool {
        let start = self.written.load(Relaxed);
        let limit = self.read.load(Acquire) + self.words.len();
        let mut end = start;
        // The first word is a place for the length.
        for word in [0].into_iter().chain(record) {
            if end == limit {
                return false;
            }
            self.word(end).store(word, Relaxed);
            end += 1;
        }
        self.word(start).store(end - start, Relaxed);
        self.written.store(end, Release);
        true
    }

    /// Takes out the records that are there now.
    pub fn drain(&self, mut take: impl FnMut(&[usize])) {
        let (mut start, last) = (self.read.load(Relaxed), self.written.load(Acquire));
        let mut record = Vec::new();
        while start < last {
            let end = start + self.word(start).load(Relaxed);
            record.clear();
            record.extend((start + 1..end).map(|at| self.word(at).load(Relaxed)));
            self.read.store(end, Release);
            take(&record);
            start = end;
        }
    }
}
