//! `hartbreak inject --count`

use std::time::Duration;

use super::{Result, Target, job, print};
use crate::events::on_hart;
use crate::qmp::schema::{Percentiles, Storm, StormReport};

pub fn run(vm: &Target, storm: Storm) -> Result {
    let report: StormReport = job::follow(vm, &mut vm.connect()?, "inject-storm", &storm, |at| {
        format!("{} of {} raised", at.done, at.total)
    })?;
    let (raised, seconds) = (report.raised, report.seconds);
    let place = on_hart((!storm.event.0.is_global()).then_some(storm.hart));
    let pace = match raised {
        2.. if seconds > 0.0 => format!(
            " in {seconds:.2} s, {:.0} a second",
            (raised - 1) as f64 / seconds
        ),
        _ => String::new(),
    };
    let mut text = format!(
        "{}{place}: {raised} raised{pace}\n\
         {} delivered ({} completed), {} merged, {} dropped, {} pending\n",
        storm.event,
        report.delivered,
        report.completed,
        report.merged,
        report.dropped,
        report.pending
    );
    let row = |name: &str, cells: [String; 6]| {
        let cells = cells.map(|cell| format!("{cell:>10}"));
        format!("{name:<19}{}\n", cells.concat())
    };
    if report.delivered > 0 {
        let headings = ["min", "p50", "p90", "p99", "p99.9", "max"];
        text += &row("", headings.map(String::from));
    }
    let time = |ns| format!("{:.1?}", Duration::from_nanos(ns));
    let cells = |it: Percentiles| [it.min, it.p50, it.p90, it.p99, it.p999, it.max].map(time);
    text.extend(report.entry_ns.map(|it| row("raise to entry", cells(it))));
    text.extend((report.completion_ns).map(|it| row("raise to completion", cells(it))));
    print(&text)?;
    match report.stuck {
        Some(why) => Err(format!("gave up after {raised} of {} raises: {why}", storm.count).into()),
        None if raised < storm.count => {
            Err(format!("interrupted after {raised} of {} raises", storm.count).into())
        }
        None => Ok(()),
    }
}
