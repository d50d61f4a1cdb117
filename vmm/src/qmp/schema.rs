//! The arguments and replies of the SSE commands, shared by the VMM and the command line.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use vsbi::abi::sse::{EventId, STANDARD_EVENTS};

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
                crate::units::parse_number(text).ok()?.try_into().ok()?,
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

/// The arguments of `inject-sse`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Inject {
    pub event: EventName,
    /// Whose local event; a global one goes to any hart that is ready.
    #[serde(default)]
    pub hart: usize,
    #[serde(default)]
    pub wait: bool,
    /// How long to wait, in seconds.
    pub timeout: Option<f64>,
    /// The counter that a `pmu-overflow` shows as overflowed.
    pub counter: Option<usize>,
}

/// The reply to `inject-sse`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Injected {
    pub event: EventName,
    /// A local event's hart, or the one on which a global event's handler completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hart: Option<usize>,
    pub status: InjectStatus,
    /// The event was pending already, and its handler runs once for both.
    pub merged: bool,
    /// Why the event stays pending: a fixed word for programs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The same for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub desc: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum InjectStatus {
    /// Nothing stands in its way.
    Ready,
    Pending,
    Completed,
}

/// The reply to `query-status`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Status {
    pub running: bool,
    pub status: String,
}

/// The reply to `query-sse`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SseInfo {
    /// The ways by which the guest's SSE calls reach us.
    pub transports: Vec<String>,
    /// What counts for the PMU alias, once the guest has used it: `perf` or `timer`.
    pub overflow_source: Option<String>,
    pub harts: Vec<HartInfo>,
    pub global: Vec<EventInfo>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct HartInfo {
    pub hart: usize,
    pub stopped: bool,
    pub masked: bool,
    pub events: Vec<EventInfo>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct EventInfo {
    pub event: EventName,
    pub id: u32,
    pub state: String,
    pub pending: bool,
    pub priority: u32,
    pub one_shot: bool,
    /// A local event's own hart; for a global one, where it runs or else its preferred hart.
    pub hart: usize,
    pub raised: u64,
    pub merged: u64,
    pub dropped: u64,
    pub delivered: u64,
    pub completed: u64,
    pub abandoned: u64,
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
