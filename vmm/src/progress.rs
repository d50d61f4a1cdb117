//! Showing progress on a terminal.

use std::io::{IsTerminal, Write};

/// A line on standard error that is rewritten in place, and erased when dropped.
#[derive(Debug)]
pub struct Line {
    visible: bool,
}

impl Default for Line {
    fn default() -> Self {
        Self {
            visible: std::io::stderr().is_terminal(),
        }
    }
}

impl Line {
    pub fn show(&self, text: &str) {
        if self.visible {
            // Nothing depends on it.
            let _ = std::io::stderr()
                .write_all(format!("\r{}\x1b[K", crate::log::printable(text)).as_bytes());
        }
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.show("");
    }
}

/// The progress of reading or writing guest memory.
pub struct Meter {
    what: &'static str,
    line: Line,
    shown: Option<u64>,
}

impl Meter {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            line: Line::default(),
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
