//! The arguments and replies of commands, shared by the VMM and the command line. Those of profiles,
//! sweeps and exact injections are beside their jobs.

use serde::{Deserialize, Serialize};

use crate::events::EventName;
use crate::inspect::schema::Samples;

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
    #[serde(flatten)]
    pub counts: vsbi::sse::Counts,
}

/// The arguments of `job-cancel`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct JobId {
    pub id: String,
}

/// The data of `JOB_PROGRESS`, which goes only to the client that started the job.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct JobReport {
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

/// Tells a few times a second how many bytes of RAM are `done`, of a `total`.
pub const PROGRESS_EVENT: &str = "WRITE_PROGRESS";

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SaveSnapshot {
    /// As given to `getfd`.
    pub fdname: String,
    /// Whether a running VM goes on afterwards. By default it does unless it can write to a disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume: Option<bool>,
}

/// QEMU's arguments, as far as we serve them.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct DumpGuestMemory {
    /// `fd:` and the name given to `getfd`.
    pub protocol: String,
    /// Makes no difference: a dump has both physical and virtual addresses.
    #[serde(default)]
    pub paging: bool,
    #[serde(default)]
    pub detach: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub format: Option<String>,
}
