//! What gdb can learn of events, and its `monitor inject`.

use vsbi::sse::Origin;

use super::target::Target;
use crate::events::{EventName, MERGED, describe};
use crate::sys::units;
use crate::vcpu::Shared;

const USAGE: &str =
    "monitor inject EVENT [HART]  raises an event, by default on the hart that stopped last";

pub fn run(target: &mut Target, command: &str) -> String {
    let command = command.to_ascii_lowercase();
    let result = match command.split_whitespace().collect::<Vec<_>>()[..] {
        ["inject", event] => inject(target, event, None),
        ["inject", event, hart] | ["inject", event, "--hart", hart] => {
            inject(target, event, Some(hart))
        }
        _ => Err(USAGE.into()),
    };
    result.unwrap_or_else(|problem| problem)
}

fn inject(target: &mut Target, event: &str, hart: Option<&str>) -> Result<String, String> {
    let EventName(event) = event.parse()?;
    let shared = &target.session.shared;
    let hart = hart.map(units::parse_number).transpose()?;
    let hart = hart.map_or(target.current, |hart| hart.try_into().unwrap_or(usize::MAX));
    shared.check_target(event, hart)?;
    let raised = shared.sse.raise(event, hart, Origin::Host);
    let raised = raised.map_err(|error| error.to_string())?;
    target.injected = true;
    let hart = shared.sse.taker(event).unwrap_or(hart);
    let merged = if raised.merged { MERGED } else { "" };
    Ok(match raised.obstacle.map(describe) {
        None => format!("{event}: hart {hart} enters it when it next steps or runs{merged}"),
        Some((_, why)) => format!("{event}: stays pending: {why}{merged}"),
    })
}

/// For `info threads`.
pub fn describe_hart(shared: &Shared, hart: usize) -> String {
    let report = shared.sse.hart_report(hart);
    let events = report.events.into_iter().chain(shared.sse.global_report());
    let running = events.filter(|event| event.running_on == Some(hart));
    let handlers: String = running
        .map(|event| format!(", handling {}", event.id))
        .collect();
    let stopped = if report.stopped { ", stopped" } else { "" };
    format!("hart {hart}{stopped}{handlers}")
}
