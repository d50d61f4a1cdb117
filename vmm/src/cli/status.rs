//! `hartbreak status`

use std::fmt::Write;

use serde::Serialize;

use super::{Result, Target, print};
use crate::qmp::schema::{self, EventInfo, SseInfo};

#[derive(Debug, clap::Args)]
pub struct Status {
    #[command(flatten)]
    vm: Target,
    /// Print the replies to query-status and query-sse as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: schema::Status,
    #[serde(flatten)]
    sse: SseInfo,
}

impl Status {
    pub fn run(self) -> Result {
        let mut vm = self.vm.connect()?;
        let report = Report {
            status: vm.query("query-status")?,
            sse: vm.query("query-sse")?,
        };
        print(&if self.json {
            serde_json::to_string_pretty(&report)?
        } else {
            report.table()?
        })
    }
}

impl Report {
    fn table(&self) -> Result<String> {
        let Self { status, sse } = self;
        let transports = if sse.transports.is_empty() {
            "none".into()
        } else {
            sse.transports.join(", ")
        };
        let mut text = format!("status: {}\nSSE transports: {transports}\n", status.status);
        if let Some(source) = &sse.overflow_source {
            writeln!(text, "overflow source: {source}")?;
        }
        for hart in &sse.harts {
            let state = match (hart.stopped, hart.masked) {
                (true, _) => "stopped",
                (false, true) => "masked",
                (false, false) => "takes events",
            };
            writeln!(text, "hart {}: {state}", hart.hart)?;
        }
        let local = sse.harts.iter().flat_map(|hart| &hart.events);
        let is_used = |event: &&EventInfo| event.state != "unused" || event.counts.raised > 0;
        let used = Vec::from_iter(local.chain(&sse.global).filter(is_used));
        if used.is_empty() {
            return Ok(text + "No event has been registered or raised.");
        }
        text += "\nevent            hart  state               priority";
        text += "    raised    merged   dropped delivered completed abandoned\n";
        for event in used {
            let (name, hart, priority) = (event.event.to_string(), event.hart, event.priority);
            let state = event.state.clone() + if event.pending { ", pending" } else { "" };
            write!(text, "{name:<16} {hart:>4}  {state:<19} {priority:>8}")?;
            let counts = event.counts;
            let fates = [
                counts.raised,
                counts.merged,
                counts.dropped,
                counts.delivered,
            ];
            for count in fates
                .into_iter()
                .chain([counts.completed, counts.abandoned])
            {
                write!(text, " {count:>9}")?;
            }
            text.push('\n');
        }
        Ok(text)
    }
}
