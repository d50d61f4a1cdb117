//! Running a long command: a line of progress on a terminal, and Ctrl-C to end it early.

use std::sync::atomic::{AtomicBool, Ordering};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Target;
use crate::qmp::schema::{JobId, JobReport};
use crate::qmp::{Client, ClientError};
use crate::sys::progress::StatusLine;
use crate::sys::signals::set_action;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// A `job-id` that no other client has.
pub fn new_id() -> String {
    let now = std::time::SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default();
    format!("hartbreak-{}-{}", std::process::id(), now.subsec_nanos())
}

/// Runs a command whose arguments have a `job-id`. `describe` words each report of its progress.
/// SIGINT or SIGTERM cancels the job, which then replies with what it has; a second one ends us.
pub fn follow<T: DeserializeOwned>(
    vm: &Target,
    client: &mut Client,
    command: &str,
    arguments: impl Serialize,
    mut describe: impl FnMut(JobReport) -> String,
) -> Result<T, ClientError> {
    catch_interrupts();
    let line = StatusLine::default();
    client.execute_watching(command, arguments, |event| {
        let Some(progress) = JobReport::deserialize(&event["data"])
            .ok()
            .filter(|_| event["event"] == "JOB_PROGRESS")
        else {
            return;
        };
        let (id, percent) = (
            progress.id.clone(),
            progress.done.saturating_mul(100) / progress.total.max(1),
        );
        line.show(&format!(
            "{percent:3}%  {}  (Ctrl-C ends it early)",
            describe(progress)
        ));
        if INTERRUPTED.swap(false, Ordering::Relaxed) {
            // This connection is busy until the reply. If the job has ended meanwhile, all is well.
            let _ = vm.connect().and_then(|mut other| {
                other.execute::<serde_json::Value>("job-cancel", JobId { id })
            });
        }
    })
}

fn catch_interrupts() {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        set_action(signal, note, libc::SA_RESETHAND, |_| false);
    }
}
