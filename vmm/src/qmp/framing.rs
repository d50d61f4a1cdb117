//! Cuts a byte stream into messages. QMP has no delimiter: a message ends where its braces close.

use super::Error;

/// The longest message, in bytes.
pub const MAX_BYTES: usize = 256 << 10;
/// The deepest nesting of objects and arrays.
pub const MAX_DEPTH: usize = 32;

/// JSON's white space, which is less than ASCII's.
pub(super) fn is_blank(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// Finds the ends of messages, looking at each byte once however the stream is split.
#[derive(Debug, Default)]
pub struct Framer {
    text: Vec<u8>,
    depth: usize,
    /// The quote that opened the string we are in. QMP allows `'`, which JSON parsers do not.
    quote: Option<u8>,
    escaped: bool,
    /// The message was refused already, and the rest of it is being passed over.
    refused: bool,
}

impl Framer {
    /// Takes one byte. At the end of a message, returns it as standard JSON, not yet parsed.
    pub fn push(&mut self, byte: u8) -> Option<Result<Vec<u8>, Error>> {
        // The specification's way to resynchronise: a byte that JSON has no place for.
        let blank = is_blank(byte);
        let stray = match self.quote {
            Some(_) => byte < b' ',
            None => byte.is_ascii_control() && !blank,
        };
        if stray || byte == 0xff {
            let was_refused = std::mem::take(self).refused;
            let error = Error::new(format!("JSON parse error: stray byte {byte:#04x}"));
            return (!was_refused).then_some(Err(error));
        }
        if self.quote.is_some() {
            self.push_in_string(byte);
        } else if self.depth == 0 && blank && self.text.is_empty() && !self.refused {
            return None;
        } else if let Some(end) = self.push_outside_string(byte) {
            return end.map(Ok);
        }
        self.check_limits().map(Err)
    }

    /// At the end of the stream, what is left over: it cannot be a whole message.
    pub fn finish(&mut self) -> Option<Vec<u8>> {
        self.take().filter(|text| !text.is_empty())
    }

    fn push_in_string(&mut self, byte: u8) {
        let escaped = std::mem::take(&mut self.escaped);
        match byte {
            b'\'' if escaped => self.text.push(byte),
            _ if escaped => self.text.extend([b'\\', byte]),
            b'\\' => self.escaped = true,
            _ if self.quote == Some(byte) => {
                self.quote = None;
                self.text.push(b'"');
            }
            b'"' => self.text.extend(b"\\\""),
            _ => self.text.push(byte),
        }
    }

    /// Returns `Some` where a message ends, with its text unless it was refused.
    fn push_outside_string(&mut self, byte: u8) -> Option<Option<Vec<u8>>> {
        match byte {
            b'"' | b'\'' if self.depth > 0 => {
                self.quote = Some(byte);
                self.text.push(b'"');
                return None;
            }
            b'{' | b'[' => {
                // Stray text ends where the next message begins, or else with its line.
                let stray = self.depth == 0 && (self.refused || !self.text.is_empty());
                let end = stray.then(|| self.take());
                self.depth += 1;
                self.text.push(byte);
                return end;
            }
            _ => self.text.push(byte),
        }
        let ends = match byte {
            b'}' | b']' if self.depth > 0 => {
                self.depth -= 1;
                self.depth == 0
            }
            b'\n' | b'\r' => self.depth == 0,
            _ => false,
        };
        ends.then(|| self.take())
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        let Self { text, refused, .. } = std::mem::take(self);
        (!refused).then_some(text)
    }

    fn check_limits(&mut self) -> Option<Error> {
        let excess = if self.refused {
            self.text.clear();
            return None;
        } else if self.text.len() > MAX_BYTES {
            format!("longer than {} KiB", MAX_BYTES >> 10)
        } else if self.depth > MAX_DEPTH {
            format!("nested more than {MAX_DEPTH} deep")
        } else {
            return None;
        };
        (self.refused, self.text) = (true, Vec::new());
        Some(Error::new(format!(
            "JSON parse error: the message is {excess}"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames(input: &[u8]) -> Vec<String> {
        let mut framer = Framer::default();
        let text = |frame: Result<Vec<u8>, Error>| match frame {
            Ok(text) => String::from_utf8_lossy(&text).into_owned(),
            Err(error) => error.to_string(),
        };
        input
            .iter()
            .filter_map(|&byte| framer.push(byte))
            .map(text)
            .collect()
    }

    #[test]
    fn messages_need_no_delimiter_and_may_span_lines() {
        let input = b"{\"a\":\"}\\\"\"}{\"b\":\r\n[1]}\r\n  {}";
        assert_eq!(frames(input), [r#"{"a":"}\""}"#, "{\"b\":\r\n[1]}", "{}"]);
    }

    #[test]
    fn single_quotes_become_double_ones() {
        assert_eq!(frames(br#"{'a':'"it\'s"'}"#), [r#"{"a":"\"it's\""}"#]);
    }

    #[test]
    fn stray_text_is_a_message_of_its_own() {
        assert_eq!(frames(b"it's junk\n}{}"), ["it's junk\n", "}", "{}"]);
    }

    #[test]
    fn a_control_byte_resynchronises() {
        assert_eq!(
            frames(b"{\"a\": [\xff{}"),
            ["JSON parse error: stray byte 0xff", "{}"]
        );
        assert_eq!(
            frames(b"{\"a\": \x7f{\"\x7f\":1}"),
            ["JSON parse error: stray byte 0x7f", "{\"\x7f\":1}"]
        );
        assert_eq!(
            frames(b"{\"a\n{}"),
            ["JSON parse error: stray byte 0x0a", "{}"]
        );
    }

    #[test]
    fn a_message_past_a_limit_is_refused_once_and_the_next_is_read() {
        let long = format!("{{\"a\":\"{}\"}}{{}}", "x".repeat(3 * MAX_BYTES));
        let refusal = "JSON parse error: the message is longer than 256 KiB";
        assert_eq!(frames(long.as_bytes()), [refusal, "{}"]);
        let deep = format!("{}{}{{}}", "[".repeat(1000), "]".repeat(1000));
        let refusal = "JSON parse error: the message is nested more than 32 deep";
        assert_eq!(frames(deep.as_bytes()), [refusal, "{}"]);
    }
}
