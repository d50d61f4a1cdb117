//! The progress of reading or writing guest memory.

use super::progress::Line;

pub struct Meter {
    what: &'static str,
    line: Line,
    shown: Option<u64>,
}

impl Meter {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            line: Line::new(),
            shown: None,
        }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        let percent = done.saturating_mul(100) / total.max(1);
        if self.shown.replace(percent) != Some(percent) {
            self.line
                .show(&format!("{percent:3}%  {} {} MiB", self.what, total >> 20));
        }
    }
}
