//! SSE events, and what keeps them pending, in the words that users see.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vsbi::abi::sse::{EventId, STANDARD_EVENTS};
use vsbi::sse::Obstacle;

/// An event as users name it: `local-software`, `LOCAL_SOFTWARE`, `"0xffff0000"` or a JSON number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "serde_json::Value", into = "String")]
pub struct EventName(pub EventId);

impl FromStr for EventName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wanted = text.trim().to_ascii_lowercase().replace('_', "-");
        let named = EventId::STANDARD
            .iter()
            .find(|(_, name)| *name == wanted)
            .map(|&(id, _)| id);
        let numbered = || {
            Some(EventId(
                crate::sys::units::parse_number(text)
                    .ok()?
                    .try_into()
                    .ok()?,
            ))
        };
        named.or_else(numbered).map(Self).ok_or_else(|| {
            let names = STANDARD_EVENTS.map(|id| id.to_string()).join(", ");
            format!("unknown event {text:?}: give a 32-bit number or one of {names}")
        })
    }
}

impl TryFrom<serde_json::Value> for EventName {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        value
            .as_str()
            .map_or_else(|| value.to_string().parse(), str::parse)
    }
}

impl From<EventName> for String {
    fn from(name: EventName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for EventName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What messages add when a raise is merged.
pub const MERGED: &str = " (merged with one that was already pending)";

/// For a message about an event, which may be global.
pub fn on_hart(hart: Option<usize>) -> String {
    hart.map_or(String::new(), |hart| format!(" on hart {hart}"))
}

/// A fixed word for programs, and a clause for people.
pub fn describe(obstacle: Obstacle) -> (&'static str, String) {
    match obstacle {
        Obstacle::HartStopped => (
            "hart-stopped",
            "hart stopped: the guest has to start it".into(),
        ),
        Obstacle::Unregistered => (
            "unregistered",
            "unregistered: the guest has no handler for it".into(),
        ),
        Obstacle::Disabled => (
            "disabled",
            "disabled: the guest has a handler but has not enabled it".into(),
        ),
        Obstacle::Masked => (
            "masked",
            "masked: the guest takes no events on that hart".into(),
        ),
        Obstacle::HandlerRunning(event) => (
            "handler-running",
            format!("handler still running: that of {event}"),
        ),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_event_is_named_however_users_type_it() {
        let forms = [
            json!("local-software"),
            json!(" LOCAL_Software"),
            json!("0xFFFF0000"),
            json!(0xffff_0000_u32),
        ];
        for form in forms {
            assert_eq!(
                from_value::<EventName>(form).unwrap().0,
                EventId::LOCAL_SOFTWARE
            );
        }
        for wrong in [json!("nmi"), json!(1_u64 << 32), json!(-1), json!(null)] {
            let error = from_value::<EventName>(wrong).unwrap_err().to_string();
            assert!(error.contains("one of local-high-ras"), "{error}");
        }
    }
}
