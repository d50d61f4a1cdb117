//! Messages to the user, on standard error.

use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many messages a guest's misbehaviour can cause in the life of the process. It is far less
/// than a pipe holds, so a guest can neither fill a disk nor block a hart on a slow reader.
const GUEST_FAULTS: u64 = 32;

/// Says one line. Control characters are escaped, so that text from a user or a guest stays text.
pub fn warn(message: impl Display) {
    let line = format!("hartbreak: {}\n", printable(&message.to_string()));
    // With standard error closed there is nobody left to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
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
