//! The arguments and replies of exact injection and sweeps.

use serde::{Deserialize, Serialize};

use crate::events::EventName;

/// The arguments of `inject-sse-at`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct InjectAt {
    pub event: EventName,
    /// The instruction's virtual address.
    pub address: u64,
    /// Where its function starts, if there may be data before that.
    pub function: Option<u64>,
    /// Without one, the first hart that comes by and can take the event.
    pub hart: Option<usize>,
    #[serde(default)]
    pub wait: bool,
    /// In seconds.
    pub timeout: Option<f64>,
}

/// The reply to `inject-sse-at`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct InjectedAt {
    pub hart: usize,
    /// The pc that the handler sees as interrupted.
    pub pc: u64,
    /// With `wait`, the registers that the handler left changed, as `NAME OLD -> NEW`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<Vec<String>>,
}

/// The arguments of `sweep-sse`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Sweep {
    pub event: EventName,
    pub ranges: Vec<CodeRange>,
    pub hart: Option<usize>,
    /// How long to wait for an instruction, and to watch the guest after an event, in seconds.
    pub timeout: Option<f64>,
    /// Asks for `JOB_PROGRESS` events, and allows `job-cancel`.
    pub job_id: Option<String>,
}

/// Whole instructions, by virtual address.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct CodeRange {
    pub address: u64,
    pub length: u64,
}

/// The reply to `sweep-sse`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Swept {
    /// In the order of their addresses.
    pub instructions: Vec<Finding>,
    /// Why the sweep could not go on, if it did not finish.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cut_short: Option<String>,
    /// How often the guest went back to where the sweep began.
    #[serde(default)]
    pub rollbacks: u64,
    /// What last kept the guest from taking the event, if anything did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
}

impl Swept {
    /// What the user must be told if the guest was rolled back.
    pub fn rollback_note(&self) -> Option<String> {
        let often = match self.rollbacks {
            0 => return None,
            1 => "once".into(),
            count => format!("{count} times"),
        };
        Some(format!(
            "the guest was rolled back {often} to where the sweep began"
        ))
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Finding {
    pub address: u64,
    pub encoding: u32,
    pub result: Verdict,
    /// The particulars, for people.
    pub desc: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Survived,
    NotReached,
    Crashed,
    Hung,
    ChangedRegisters,
}
