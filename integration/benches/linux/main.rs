//! Boot, disk and network for Debian's kernel, beside QEMU with KVM and kvmtool.

#![cfg(target_arch = "riscv64")]

mod meter;
mod vmm;
mod work;

use std::time::Instant;

use integration::linux::Guest;
use integration::report::{self, Row, Table};
use integration::{Process, place};

use self::vmm::Vmm;

/// Adds our figure beside the peers', and returns the row and the best of theirs.
fn compare<'a>(
    table: &'a mut Table,
    work: &str,
    unit: &str,
    figures: &[f64],
) -> (&'a mut Row, f64) {
    let row = table.row(work, figures[0], unit);
    for (peer, &figure) in Vmm::all().iter().zip(figures).skip(1) {
        row.peer(peer.name(), figure);
    }
    (row, figures[1..].iter().copied().fold(f64::MAX, f64::min))
}

#[test]
fn boot() {
    let guest = Guest::new(&[], "echo booted; poweroff -f");
    let runs = if place::counted() { 1 } else { 3 };
    let time = |vmm: &Vmm| {
        let start = Instant::now();
        let outcome = Process::spawn(&mut vmm.command(&guest, None))
            .wait()
            .success();
        assert!(outcome.stdout.contains("booted"), "{outcome}");
        start.elapsed().as_secs_f64() * 1e3
    };
    let figures: Vec<_> = Vmm::all()
        .iter()
        .map(|vmm| report::median((0..runs).map(|_| time(vmm))))
        .collect();
    let mut table = Table::new("Linux: launch to init and power-off, 1 vCPU, 256 MiB");
    let unit = if place::counted() {
        "M instructions"
    } else {
        "ms"
    };
    let (row, best) = compare(&mut table, "boot", unit, &figures);
    row.at_most(best);
    table.print();
}

mod as_root {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use integration::linux::{Network, Scratch};

    use super::*;
    use crate::meter::Meter;
    use crate::work::{DISK_WORKS, NETWORK_WORKS, STREAM, Session, Work, image};

    #[test]
    fn disk() {
        compare_all(&DISK_WORKS);
    }

    /// What no VMM can save.
    #[test]
    fn disk_floor() {
        let (scratch, meter) = (Scratch::new(64), Meter::all()[0]);
        let mut options = File::options();
        let file = options.read(true).write(true).open(image(&scratch, "disk"));
        let (file, mut buffer) = (file.unwrap(), vec![1; 1 << 20]);
        let mut table = Table::new("Linux I/O: the host's system call alone");
        for (size, bytes, count) in [("4 KiB", 4 << 10, 500), ("1 MiB", 1 << 20, 8)] {
            for verb in ["read", "write"] {
                let mut transfer = |block| match verb {
                    "read" => file.read_exact_at(&mut buffer[..bytes], block * bytes as u64),
                    _ => file.write_all_at(&buffer[..bytes], block * bytes as u64),
                };
                let cost = meter.each(count, |count| {
                    (0..count).try_for_each(&mut transfer).unwrap()
                });
                table.row(&format!("{size} {verb}"), cost, report::unit());
            }
        }
        table.print();
    }

    #[test]
    fn network() {
        compare_all(&NETWORK_WORKS);
    }

    fn compare_all(works: &[Work; 4]) {
        let (network, scratch) = (Network::enter(), Scratch::new(64));
        let guest = Session::guest(&network);
        let measure = |vmm: &Vmm| {
            let mut session = Session::start(*vmm, &guest, &network, &scratch);
            works.each_ref().map(|work| {
                Meter::all()
                    .iter()
                    .map(|&meter| session.cost(work, meter))
                    .collect::<Vec<_>>()
            })
        };
        let costs: Vec<_> = Vmm::all().iter().map(measure).collect();
        for (index, &meter) in Meter::all().iter().enumerate() {
            let mut table = Table::new(&format!("Linux I/O: {}", meter.name()));
            for (at, work) in works.iter().enumerate() {
                if meter == Meter::Time && work.name == STREAM {
                    continue;
                }
                let figures: Vec<_> = costs.iter().map(|costs| costs[at][index]).collect();
                let unit = match meter {
                    Meter::Switches => "switches",
                    _ => report::unit(),
                };
                let (row, best) = compare(&mut table, work.name, unit, &figures);
                if work.small && matches!(meter, Meter::Host | Meter::User) {
                    row.at_most(best / 2.0);
                }
            }
            table.print();
        }
    }
}
