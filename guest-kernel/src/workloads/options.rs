//! The command line: a workload's name, and options of the form `name` or `name=value`.

use alloc::format;
use alloc::string::String;
use core::time::Duration;

use super::Result;

/// In lower case.
pub struct Options(String);

impl Options {
    pub fn new(command_line: &str) -> Self {
        Self(command_line.to_ascii_lowercase())
    }

    /// Each word as a name and a value, which may be empty.
    pub fn words(&self) -> impl Iterator<Item = (&str, &str)> {
        let words = self.0.split_ascii_whitespace();
        words.map(|word| word.split_once('=').unwrap_or((word, "")))
    }

    /// The last value given under this name.
    pub fn text(&self, name: &str) -> Option<&str> {
        let matching = self.words().filter(|word| word.0 == name);
        matching.last().map(|(_, value)| value)
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        match self.text(name) {
            Some("" | "on" | "yes" | "1") => Ok(true),
            None | Some("off" | "no" | "0") => Ok(false),
            Some(other) => Err(format!("{name}={other}: use `{name}` or `{name}=off`").into()),
        }
    }

    /// A whole number from 1 to `max`, which may have `_` or `,` between its digits.
    pub fn number(&self, name: &str, max: u64) -> Result<Option<u64>> {
        let parse = |text: &str| {
            let digits: String = text.chars().filter(|c| !matches!(c, '_' | ',')).collect();
            let number = digits.parse().ok().filter(|n| (1..=max).contains(n));
            number.ok_or(format!("{name}={text}: expected a whole number from 1 to {max}").into())
        };
        self.text(name).map(parse).transpose()
    }

    pub fn rate(&self) -> Result<Option<u64>> {
        self.number("rate", 1_000_000)
    }

    /// From `ms=N` or `seconds=N`.
    pub fn duration(&self) -> Result<Option<Duration>> {
        let millis = self
            .number("ms", u32::MAX.into())?
            .map(Duration::from_millis);
        Ok(millis.or(self
            .number("seconds", u32::MAX.into())?
            .map(Duration::from_secs)))
    }
}
