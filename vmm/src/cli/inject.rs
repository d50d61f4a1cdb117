//! `hartbreak inject`

use std::time::Duration;

use super::exact::{Common, Exact};
use super::{Result, Target, job, print, storm};
use crate::events::{EventName, MERGED, on_hart};
use crate::qmp::schema::{self, InjectStatus, Injected, MemoryError, Severity, Storm};
use crate::sys::units;

#[derive(Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("waiting").args(["wait", "rate"])))]
#[command(group(clap::ArgGroup::new("timed").args(["wait", "rate", "at", "sweep"]).multiple(true)))]
pub struct Inject {
    /// local-software, global-software, local-high-ras, global-high-ras, local-low-ras,
    /// global-low-ras, pmu-overflow, an event's number, or memory-error
    #[arg(value_parser = Subject::parse)]
    event: Subject,
    #[command(flatten)]
    vm: Target,
    /// The hart that takes a local event [default: 0; any for --at and --sweep], or that met a memory error [default: none]
    #[arg(long, value_name = "N")]
    hart: Option<usize>,
    /// Return when the guest's handler has completed, or fail and say why it has not
    #[arg(long)]
    wait: bool,
    /// How long to wait, like 500ms or 30s [default: 5s]
    #[arg(long, value_name = "TIME", requires = "timed", value_parser = units::parse_duration)]
    timeout: Option<Duration>,
    /// The counter that a pmu-overflow shows as overflowed
    #[arg(long, value_name = "N")]
    counter: Option<usize>,
    /// Raise it this many times, at a --rate or each after the last with --wait, and report
    #[arg(long, value_name = "N", help_heading = "Storms", requires = "waiting", conflicts_with = "counter", value_parser = units::parse_number)]
    count: Option<u64>,
    /// Raises a second, like 500 or 10kHz
    #[arg(long, value_name = "HZ", help_heading = "Storms", requires = "count", value_parser = units::parse_rate)]
    rate: Option<f64>,
    /// The guest physical address of the error
    #[arg(long, help_heading = "Memory errors", conflicts_with_all = ["count", "counter"], value_parser = units::parse_number)]
    address: Option<u64>,
    /// How bad it is [default: recoverable]
    #[arg(
        long,
        help_heading = "Memory errors",
        requires = "address",
        ignore_case = true
    )]
    severity: Option<Severity>,
    #[command(flatten)]
    exact: Exact,
}

#[derive(Clone, Copy, Debug)]
enum Subject {
    Event(EventName),
    MemoryError,
}

impl Subject {
    fn parse(text: &str) -> std::result::Result<Self, String> {
        match &*text.trim().replace('_', "-").to_ascii_lowercase() {
            "memory-error" => Ok(Self::MemoryError),
            _ => Ok(Self::Event(
                text.parse()
                    .map_err(|error: String| error + ", or memory-error")?,
            )),
        }
    }
}

impl Inject {
    pub fn run(self) -> Result {
        let (vm, counter, rate) = (&self.vm, self.counter, self.rate);
        let timeout = self.timeout.map(|timeout| timeout.as_secs_f64());
        let (hart, wait) = (self.hart.unwrap_or(0), self.wait);
        let event = match (self.event, self.address) {
            (Subject::Event(event), None) => event,
            (Subject::MemoryError, Some(address)) => {
                let (severity, hart) = (self.severity.unwrap_or_default(), self.hart);
                let arguments = MemoryError {
                    address,
                    severity,
                    hart,
                    wait,
                    timeout,
                };
                return show(vm.connect()?.execute("inject-memory-error", arguments)?);
            }
            (Subject::MemoryError, None) => {
                return Err("memory-error needs --address, a guest physical address".into());
            }
            (Subject::Event(event), Some(_)) => {
                return Err(format!("--address goes with memory-error, not with {event}").into());
            }
        };
        if self.exact.is_wanted() {
            let hart = self.hart;
            return self.exact.run(&Common {
                vm,
                event,
                hart,
                wait,
                timeout,
            });
        }
        if let Some(count) = self.count {
            let job_id = Some(job::new_id());
            return storm::run(
                vm,
                Storm {
                    event,
                    hart,
                    count,
                    rate,
                    timeout,
                    job_id,
                },
            );
        }
        let arguments = schema::Inject {
            event,
            hart,
            wait,
            timeout,
            counter,
        };
        show(vm.connect()?.execute("inject-sse", arguments)?)
    }
}

fn show(reply: Injected) -> Result {
    let place = on_hart(reply.hart);
    let outcome = match reply.status {
        InjectStatus::Completed => "completed".to_owned(),
        InjectStatus::Ready => "ready to run".to_owned(),
        InjectStatus::Pending => format!("stays pending: {}", reply.desc.unwrap_or_default()),
    };
    let merged = if reply.merged { MERGED } else { "" };
    print(&format!("{}{place}: {outcome}{merged}", reply.event))
}
