//! Messages to the user, on standard error.

use std::fmt::Display;
use std::io::Write;
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::output::Output;

/// How many messages a guest's misbehaviour can cause in the life of the process.
const GUEST_FAULTS: u64 = 32;

static QUEUEING: AtomicBool = AtomicBool::new(false);
/// Made by the first message that is queued.
static QUEUE: OnceLock<Option<Output>> = OnceLock::new();

/// While this lives, no message makes its thread wait. Standard error is often the very pipe or
/// terminal that the guest's console has filled, and a hart that waited there would hold up `quit`.
pub struct Queueing {
    patience: Duration,
}

impl Queueing {
    /// In the end, a reader that takes nothing is waited for as long as `patience`.
    pub fn start(patience: Duration) -> Self {
        QUEUEING.store(true, Ordering::SeqCst);
        Self { patience }
    }
}

impl Drop for Queueing {
    fn drop(&mut self) {
        QUEUEING.store(false, Ordering::SeqCst);
        if let Some(Some(queue)) = QUEUE.get() {
            // A failure leaves nobody to tell.
            let _ = queue.finish(Some(self.patience));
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

/// Says what a guest did wrong, unless it has used up its share of the log.
pub fn guest_fault(message: impl Display) {
    static SAID: AtomicU64 = AtomicU64::new(0);
    match SAID.fetch_add(1, Ordering::Relaxed) {
        ..GUEST_FAULTS => warn(message),
        GUEST_FAULTS => warn(format_args!(
            "that makes {GUEST_FAULTS} faults by the guest; no more are logged"
        )),
        _ => {}
    }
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
