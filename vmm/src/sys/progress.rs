//! Showing progress on a terminal.

use std::io::{IsTerminal, Write};

/// A line on standard error that is rewritten in place, and erased when dropped.
#[derive(Debug)]
pub struct StatusLine {
    visible: bool,
}

impl Default for StatusLine {
    fn default() -> Self {
        Self {
            visible: std::io::stderr().is_terminal(),
        }
    }
}

impl StatusLine {
    pub fn show(&self, text: &str) {
        if self.visible {
            // Nothing depends on it.
            let _ = std::io::stderr()
                .write_all(format!("\r{}\x1b[K", crate::sys::log::printable(text)).as_bytes());
        }
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.show("");
    }
}

/// Hears how many bytes are done, and of how many. An error from it ends the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> std::io::Result<()>;

/// The progress of reading or writing guest memory.
pub struct ProgressBar {
    what: &'static str,
    line: StatusLine,
    shown: Option<u64>,
}

impl ProgressBar {
    pub fn new(what: &'static str) -> Self {
        Self {
            what,
            line: StatusLine::default(),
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
