//! The arguments and replies of storms, RAS reports, profiles and backtraces.

use serde::{Deserialize, Serialize};

use super::schema::EventName;
use crate::unwind::Stack;

/// The arguments of `job-cancel`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobId {
    pub id: String,
}

/// The data of `JOB_PROGRESS`, which goes only to the client that started the job.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct JobProgress {
    pub id: String,
    pub done: u64,
    pub total: u64,
    /// A profile's samples since the last such event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samples: Option<Samples>,
}

/// The arguments of `inject-storm`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Storm {
    pub event: EventName,
    #[serde(default)]
    pub hart: usize,
    pub count: u64,
    /// Raises per second. Without it, each raise waits for the handler of the last.
    pub rate: Option<f64>,
    /// How long to wait for a handler, in seconds.
    pub timeout: Option<f64>,
    pub job_id: Option<String>,
}

/// The reply to `inject-storm`: `raised = delivered + merged + dropped + pending`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct StormReport {
    pub raised: u64,
    pub delivered: u64,
    pub merged: u64,
    pub dropped: u64,
    pub pending: u64,
    /// Those of the delivered whose handlers completed.
    pub completed: u64,
    /// From the first raise to the last.
    pub seconds: f64,
    /// From a raise to the entry of its handler.
    pub entry_ns: Option<Percentiles>,
    /// From a raise to the completion of its handler.
    pub completion_ns: Option<Percentiles>,
    /// Why the storm gave up waiting, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Percentiles {
    pub min: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
}

/// The arguments of `inject-memory-error`. Its reply is that of `inject-sse`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MemoryError {
    /// A guest physical address.
    pub address: u64,
    #[serde(default)]
    pub severity: Severity,
    /// The hart that met the error. Without one, the event is global.
    pub hart: Option<usize>,
    #[serde(default)]
    pub wait: bool,
    pub timeout: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    /// The data is intact
    Corrected,
    /// The page's data is lost, and the rest of the machine is sound
    #[default]
    Recoverable,
    /// The guest must not go on
    Fatal,
}

/// The arguments of `profile`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Profile {
    /// Samples per second on each hart.
    pub rate: f64,
    /// In seconds.
    pub duration: f64,
    /// All of them, if this is empty.
    #[serde(default)]
    pub harts: Vec<usize>,
    #[serde(default)]
    pub pc_only: bool,
    pub job_id: Option<String>,
}

/// The reply to `profile`: the samples that no `JOB_PROGRESS` has carried.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Samples {
    /// Since the profile began.
    pub seconds: f64,
    pub harts: Vec<HartSamples>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct HartSamples {
    pub hart: usize,
    pub idle: u64,
    pub stopped: u64,
    /// Samples of the busy hart for which there was no room.
    pub lost: u64,
    /// Each stack of the busy hart, as [text](crate::unwind::to_text), and how often it was seen.
    pub stacks: Vec<(String, u64)>,
}

/// One hart in the reply to `query-stacks`.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct HartStack {
    pub hart: usize,
    pub activity: Activity,
    pub user: bool,
    pub interrupts: bool,
    /// Set if the hart is at the first instruction of its trap entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trap: Option<Trap>,
    pub stack: Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    Busy,
    /// In `wfi`, or suspended through the SBI.
    Idle,
    Stopped,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Trap {
    pub scause: u64,
    pub sepc: u64,
    pub stval: u64,
}
