//! `hartbreak inject`

use std::time::Duration;

use super::{Result, Target, print};
use crate::qmp::schema::{self, EventName, InjectStatus, Injected};
use crate::units;

#[derive(Debug, clap::Args)]
pub struct Inject {
    /// local-software, global-software, local-high-ras, global-high-ras, local-low-ras,
    /// global-low-ras, pmu-overflow, or an event's number
    event: EventName,
    #[command(flatten)]
    vm: Target,
    /// The hart that takes a local event
    #[arg(long, value_name = "N", default_value_t = 0)]
    hart: usize,
    /// Return when the guest's handler has completed, or fail and say why it has not
    #[arg(long)]
    wait: bool,
    /// How long to wait, like 500ms or 30s [default: 5s]
    #[arg(long, value_name = "TIME", requires = "wait", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// The counter that a pmu-overflow shows as overflowed
    #[arg(long, value_name = "N")]
    counter: Option<usize>,
}

impl Inject {
    pub fn run(self) -> Result {
        let Self {
            event,
            vm,
            hart,
            wait,
            timeout,
            counter,
        } = self;
        let timeout = timeout.map(|timeout| timeout.as_secs_f64());
        let arguments = schema::Inject {
            event,
            hart,
            wait,
            timeout,
            counter,
        };
        let reply: Injected = vm.connect()?.execute("inject-sse", arguments)?;
        let place = reply
            .hart
            .map(|hart| format!(" on hart {hart}"))
            .unwrap_or_default();
        let outcome = match reply.status {
            InjectStatus::Completed => "completed".to_owned(),
            InjectStatus::Ready => "ready to run".to_owned(),
            InjectStatus::Pending => format!("stays pending: {}", reply.desc.unwrap_or_default()),
        };
        let merged = if reply.merged { schema::MERGED } else { "" };
        print(&format!("{event}{place}: {outcome}{merged}"))
    }
}
