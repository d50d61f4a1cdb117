//! Messages to the user, on standard error.

use std::fmt::Display;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::sys::output::Output;

/// So many faults are logged one by one. After them, only each power of two is.
const IN_FULL: u64 = 8;

static QUEUEING: AtomicBool = AtomicBool::new(false);
/// Made by the first message that is queued.
static QUEUE: OnceLock<Option<Output>> = OnceLock::new();

/// While this lives, no message makes its thread wait. Standard error is often the very pipe or
/// terminal that the guest's console has filled, and a hart that waited there would hold up `quit`.
pub struct Queueing {
    timeout: Duration,
}

impl Queueing {
    /// In the end, a reader that takes nothing is waited for as long as `timeout`.
    pub fn start(timeout: Duration) -> Self {
        QUEUEING.store(true, Ordering::SeqCst);
        Self { timeout }
    }
}

impl Drop for Queueing {
    fn drop(&mut self) {
        QUEUEING.store(false, Ordering::SeqCst);
        if let Some(Some(queue)) = QUEUE.get() {
            // A failure leaves nobody to tell.
            let _ = queue.finish(Some(self.timeout));
        }
    }
}

fn queue() -> Option<&'static Output> {
    let open = || {
        let copy = std::io::stderr().as_fd().try_clone_to_owned();
        Some(Output::new(copy.ok()?.into()))
    };
    let queueing = QUEUEING.load(Ordering::SeqCst);
    queueing.then(|| QUEUE.get_or_init(open))?.as_ref()
}

/// Says one line. Control characters are escaped, so that text from a user or a guest stays text.
pub fn warn(message: impl Display) {
    let line = format!("hartbreak: {}\n", printable(&message.to_string()));
    match queue() {
        // Thousands of lines are unread, or standard error is closed: there is nobody to tell.
        Some(queue) if queue.is_full() => {}
        Some(queue) => queue.write(line.as_bytes()),
        None => drop(std::io::stderr().write_all(line.as_bytes())),
    }
}

/// Faults that a guest can cause as often as it likes. It cannot make them more than some fifty
/// lines. Each device has its own, so that a flood of one kind hides no other.
pub struct FaultLog {
    prefix: String,
    count: AtomicU64,
}

impl FaultLog {
    /// Each line starts with `prefix`.
    pub const fn new(prefix: String) -> Self {
        let count = AtomicU64::new(0);
        Self { prefix, count }
    }

    #[cold]
    pub fn report(&self, fault: impl Display) {
        let prefix = &self.prefix;
        match self.count.fetch_add(1, Ordering::Relaxed) + 1 {
            ..IN_FULL => warn(format_args!("{prefix}{fault}")),
            count if count.is_power_of_two() => warn(format_args!(
                "{prefix}{fault} (fault {count}; the next report is at twice that)"
            )),
            _ => {}
        }
    }
}

/// Says what a guest did wrong, where no device is concerned.
pub fn guest_fault(fault: impl Display) {
    static LOG: FaultLog = FaultLog::new(String::new());
    LOG.report(fault);
}

/// `text` with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut safe, character| {
        match character.is_control() {
            true => safe.extend(character.escape_default()),
            false => safe.push(character),
        }
        safe
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(
            super::printable("é\x1b[2J\n\u{9b}"),
            "é\\u{1b}[2J\\n\\u{9b}"
        );
    }
}
