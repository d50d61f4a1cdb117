//! The commands that describe the harts and their events.

use serde_json::{Value, json};
use vsbi::sse::{Counts, EventReport};

use crate::qmp::schema::{EventInfo, EventName, HartInfo, SseInfo};
use crate::vm::control::Control;
use crate::vm::hart::{Link, OverflowSource};

/// `query-cpus-fast`, which must not interrupt the guest.
pub fn cpus(control: &Control) -> Value {
    let describe = |(hart, link): (usize, &Link)| {
        json!({
            "cpu-index": hart,
            "qom-path": format!("/machine/cpu[{hart}]"),
            "thread-id": link.thread_id(),
            "props": {"core-id": hart},
            "target": "riscv64",
        })
    };
    control
        .machine
        .shared
        .links()
        .iter()
        .enumerate()
        .map(describe)
        .collect()
}

/// `query-sse`
pub fn sse(control: &Control) -> SseInfo {
    control.machine.refresh();
    let shared = &control.machine.shared;
    let hart = |hart| {
        let report = shared.sse.hart_report(hart);
        let events = report.events.iter().map(event).collect();
        HartInfo {
            hart,
            stopped: report.stopped,
            masked: report.masked,
            events,
        }
    };
    let transports = [
        ("alias", shared.offers_sse),
        ("bridge", shared.offers_sse && shared.is_bridged()),
    ];
    SseInfo {
        transports: Vec::from_iter(
            transports
                .into_iter()
                .filter(|&(_, on)| on)
                .map(|(name, _)| name.into()),
        ),
        overflow_source: OverflowSource::chosen().map(|source| source.name().into()),
        harts: (0..control.machine.hart_count()).map(hart).collect(),
        global: shared.sse.global_report().iter().map(event).collect(),
    }
}

fn event(report: &EventReport) -> EventInfo {
    let Counts {
        raised,
        merged,
        dropped,
        delivered,
        completed,
        abandoned,
    } = report.counts;
    EventInfo {
        event: EventName(report.id),
        id: report.id.0,
        state: report.state.name().into(),
        pending: report.pending,
        priority: report.priority,
        one_shot: report.one_shot,
        hart: report.running_on.unwrap_or(report.hart),
        raised,
        merged,
        dropped,
        delivered,
        completed,
        abandoned,
    }
}
