//! `hartbreak inject --count`

use std::time::Duration;

use super::{Result, Target, job, print};
use crate::qmp::tools::{Percentiles, Storm, StormReport};

pub fn run(vm: &Target, storm: Storm) -> Result {
    let report: StormReport = job::follow(vm, &mut vm.connect()?, "inject-storm", &storm, |at| {
        format!("{} of {} raised", at.done, at.total)
    })?;
    let StormReport {
        raised,
        delivered,
        merged,
        dropped,
        pending,
        completed,
        seconds,
        ..
    } = report;
    let place = match storm.event.0.is_global() {
        true => String::new(),
        false => format!(" on hart {}", storm.hart),
    };
    let pace = match raised {
        2.. if seconds > 0.0 => format!(
            " in {seconds:.2} s, {:.0} a second",
            (raised - 1) as f64 / seconds
        ),
        _ => String::new(),
    };
    let mut text = format!(
        "{}{place}: {raised} raised{pace}\n\
         {delivered} delivered ({completed} completed), {merged} merged, {dropped} dropped, {pending} pending\n",
        storm.event
    );
    let row = |name: &str, cells: [String; 6]| {
        format!(
            "{name:<19}{}\n",
            cells.map(|cell| format!("{cell:>10}")).concat()
        )
    };
    if delivered > 0 {
        text += &row(
            "",
            ["min", "p50", "p90", "p99", "p99.9", "max"].map(String::from),
        );
    }
    for (name, latency) in [
        ("raise to entry", report.entry_ns),
        ("raise to completion", report.completion_ns),
    ] {
        if let Some(Percentiles {
            min,
            p50,
            p90,
            p99,
            p999,
            max,
        }) = latency
        {
            text += &row(
                name,
                [min, p50, p90, p99, p999, max]
                    .map(|ns| format!("{:.1?}", Duration::from_nanos(ns))),
            );
        }
    }
    print(&text)?;
    match report.stuck {
        Some(why) => Err(format!("gave up after {raised} of {} raises: {why}", storm.count).into()),
        None if raised < storm.count => {
            Err(format!("interrupted after {raised} of {} raises", storm.count).into())
        }
        None => Ok(()),
    }
}
