//! The commands that describe the harts and their events.

use serde_json::{Value, json};
use vsbi::sse::EventReport;

use crate::events::EventName;
use crate::machine::Machine;
use crate::qmp::schema::{EventInfo, HartInfo, SseInfo};
use crate::vcpu::VcpuHandle;
use crate::vcpu::pmu::OverflowSource;

/// `query-cpus-fast`, which must not interrupt the guest.
pub fn cpus(machine: &Machine) -> Value {
    let describe = |(hart, vcpu): (usize, &VcpuHandle)| {
        json!({
            "cpu-index": hart,
            "qom-path": format!("/machine/cpu[{hart}]"),
            "thread-id": vcpu.kicker.thread_id(),
            "props": {"core-id": hart},
            "target": "riscv64",
        })
    };
    let vcpus = machine.shared.vcpus.iter();
    vcpus.enumerate().map(describe).collect()
}

/// `query-sse`
pub fn sse(machine: &Machine) -> SseInfo {
    machine.sync_hsm();
    let shared = &machine.shared;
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
    let transports = ["alias", "bridge"].map(String::from);
    let count = usize::from(shared.offers_sse) * (1 + usize::from(shared.is_bridged()));
    SseInfo {
        transports: transports[..count].into(),
        overflow_source: OverflowSource::chosen().map(|source| source.name().into()),
        harts: (0..machine.hart_count()).map(hart).collect(),
        global: shared.sse.global_report().iter().map(event).collect(),
    }
}

fn event(report: &EventReport) -> EventInfo {
    EventInfo {
        event: EventName(report.id),
        id: report.id.0,
        state: report.state.name().into(),
        pending: report.pending,
        priority: report.priority,
        one_shot: report.one_shot,
        hart: report.running_on.unwrap_or(report.hart),
        counts: report.counts,
    }
}
