//! The arguments and replies of profiles and backtraces.

use serde::{Deserialize, Serialize};

use super::unwind::Stack;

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
    /// Each stack of the busy hart, as [text](crate::inspect::unwind::to_text), and how often it was seen.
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
