//! Two user tasks on one hart play ping-pong through pipes, unsampled and then by each route.

use alloc::vec::Vec;
use core::time::Duration;

use crate::console::println;
use crate::hart::Hart;
use crate::perf::{Plan, Report, Route};
use crate::preempt::{self, UNMASK_INSTRUCTIONS};
use crate::sched::{self, Pipe, Placement};
use crate::time;
use crate::user::{Child, programs};
use crate::workloads::{Options, Result, require_sse};

pub fn run(options: &Options) -> Result {
    require_sse()?;
    let rate = options.rate()?.unwrap_or(999);
    let duration = options.duration()?.unwrap_or(Duration::from_secs(1));
    let (hart, ping, pong) = (Hart::this(), Pipe::new(), Pipe::new());
    let ends = [[ping.clone(), pong.clone()], [pong.clone(), ping.clone()]];
    let players = ends.map(|ends| Child::spawn(programs::relay, 0, &ends, Placement::On(hart)));
    ping.write(&[0]);
    sched::sleep(duration / 20);

    let (start, trips, unmasks) = (time::now(), ping.written(), preempt::unmasks());
    sched::sleep(duration);
    println!(
        "sampling route=none ns={} trips={} boundary_instructions={}",
        time::since(start).as_nanos() as u64,
        ping.written() - trips,
        (preempt::unmasks() - unmasks) * UNMASK_INSTRUCTIONS,
    );

    for route in [Route::Timer, Route::Overflow] {
        let (hart, mut marks) = (Some(hart), Vec::new());
        let report = Report::record(Plan { route, rate, hart }, duration, &mut || {
            marks.push(ping.written())
        })?;
        println!(
            "sampling route={route} ns={} trips={} samples={} throttled={} lost={} boundary_percent={}",
            report.elapsed.as_nanos() as u64,
            marks[1] - marks[0],
            report.samples,
            report.throttled,
            report.lost,
            report.share("irq_unmask"),
        );
    }
    ping.close();
    pong.close();
    players.iter().for_each(|player| _ = player.wait());
    Ok(())
}
