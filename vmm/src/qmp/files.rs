//! The arguments and replies of the commands that write a VM to a file.

use serde::{Deserialize, Serialize};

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

#[derive(Debug, Deserialize, Serialize)]
pub struct Written {
    /// The bytes of RAM that are not holes in the file.
    pub stored: u64,
    /// The VM was running, and has been left paused.
    pub held: bool,
}
