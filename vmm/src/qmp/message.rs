//! The shapes of QMP's messages.

use std::io;
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// Why a command failed, as the client is told.
#[derive(Clone, Debug, Deserialize, Serialize, thiserror::Error)]
#[error("{desc}")]
pub struct Error {
    pub class: String,
    pub desc: String,
}

impl Error {
    /// An error of class `GenericError`, which QMP prescribes for all new ones.
    pub fn new(desc: impl ToString) -> Self {
        Self {
            class: "GenericError".into(),
            desc: desc.to_string(),
        }
    }

    pub fn command_not_found(desc: impl ToString) -> Self {
        Self {
            class: "CommandNotFound".into(),
            desc: desc.to_string(),
        }
    }
}

/// A well-formed command, not yet known to exist.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Command {
    #[serde(rename = "execute")]
    pub name: String,
    #[serde(default)]
    arguments: Map<String, Value>,
}

impl Command {
    /// Parses a message. Its `id` comes back even if the rest is wrong, for the error to carry.
    pub fn parse(text: &[u8]) -> (Option<Value>, Result<Self, Error>) {
        match serde_json::from_slice(text) {
            Ok(Value::Object(mut members)) => {
                let id = members.remove("id");
                let command = serde_json::from_value(Value::Object(members));
                (
                    id,
                    command.map_err(|error| Error::new(format!("QMP input: {error}"))),
                )
            }
            Ok(_) => (None, Err(Error::new("QMP input must be a JSON object"))),
            Err(error) => (None, Err(Error::new(format!("JSON parse error: {error}")))),
        }
    }

    /// The arguments, as the type that the command takes.
    pub fn arguments<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_path_to_error::deserialize(&self.arguments)
            .map_err(|error| Error::new(format!("bad arguments to {}: {error}", self.name)))
    }

    pub fn job_id(&self) -> Option<&str> {
        self.arguments.get("job-id")?.as_str()
    }

    /// Checks that there are no arguments.
    pub fn no_arguments(&self) -> Result<(), Error> {
        match self.arguments.keys().next() {
            Some(name) => Err(Error::new(format!(
                "{} takes no argument `{name}`",
                self.name
            ))),
            None => Ok(()),
        }
    }
}

/// The reply to `query-version`. Clients expect the numbers under `qemu`; they are our own.
pub fn version() -> Value {
    let number = |text: &str| text.parse::<u32>().ok();
    json!({
        "qemu": {
            "major": number(env!("CARGO_PKG_VERSION_MAJOR")),
            "minor": number(env!("CARGO_PKG_VERSION_MINOR")),
            "micro": number(env!("CARGO_PKG_VERSION_PATCH")),
        },
        "package": concat!("hartbreak ", env!("CARGO_PKG_VERSION")),
    })
}

/// JSON in ASCII, which is all that the specification lets a server send.
pub(super) struct Ascii;

impl serde_json::ser::Formatter for Ascii {
    /// In JSON, all that is not ASCII is inside a string.
    fn write_raw_fragment<W>(&mut self, writer: &mut W, json: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        self.write_string_fragment(writer, json)
    }

    fn write_string_fragment<W>(&mut self, writer: &mut W, text: &str) -> io::Result<()>
    where
        W: ?Sized + io::Write,
    {
        if text.is_ascii() {
            return writer.write_all(text.as_bytes());
        }
        text.encode_utf16()
            .try_for_each(|unit| match u8::try_from(unit) {
                Ok(byte @ ..0x80) => writer.write_all(&[byte]),
                _ => write!(writer, "\\u{unit:04x}"),
            })
    }
}

pub(super) fn greeting() -> Value {
    json!({"QMP": {"version": version(), "capabilities": []}})
}

#[derive(Serialize)]
pub(super) struct Reply<T> {
    #[serde(rename = "return", skip_serializing_if = "Option::is_none")]
    value: Option<T>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
}

pub(super) fn reply<T>(id: Option<Value>, result: Result<T, Error>) -> Reply<T> {
    let (value, error) = match result {
        Ok(value) => (Some(value), None),
        Err(error) => (None, Some(error)),
    };
    Reply { value, error, id }
}

pub(super) fn event(name: &str, data: Option<Value>) -> Value {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let timestamp = json!({"seconds": now.as_secs(), "microseconds": now.subsec_micros()});
    let mut event = json!({"event": name, "timestamp": timestamp});
    if let Some(data) = data {
        event["data"] = data;
    }
    event
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_that_is_sent_is_ascii() {
        let raw = serde_json::value::to_raw_value(&json!({"é": "a\"😀"})).unwrap();
        let (message, mut sent) = (reply(Some(json!("é")), Ok(raw)), Vec::new());
        let mut serializer = serde_json::Serializer::with_formatter(&mut sent, Ascii);
        message.serialize(&mut serializer).unwrap();
        assert_eq!(
            sent,
            br#"{"return":{"\u00e9":"a\"\ud83d\ude00"},"id":"\u00e9"}"#
        );
    }
}
