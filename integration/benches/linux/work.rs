//! The I/O that is measured, and a guest that does it on request.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use integration::Process;
use integration::linux::{DISK, Guest, HOST_ADDRESS, NET, Network, Scratch};

use crate::meter::Meter;
use crate::vmm::Vmm;

pub struct Work {
    pub name: &'static str,
    /// Whether it is one small request or packet, for which there is a target.
    pub small: bool,
    /// How many are done in a run.
    count: u64,
    run: fn(&mut Session, u64),
}

/// pktgen looks for the end of a run eight times a second, so its elapsed time means nothing.
pub const STREAM: &str = "packet, in a stream from the guest";

pub const DISK_WORKS: [Work; 4] = [
    Work {
        name: "4 KiB read",
        small: true,
        count: 500,
        run: |guest, count| guest.dd("if=/dev/vda of=/dev/null iflag=direct bs=4k", count),
    },
    Work {
        name: "4 KiB write",
        small: true,
        count: 500,
        run: |guest, count| guest.dd("if=/dev/zero of=/dev/vda oflag=direct bs=4k", count),
    },
    Work {
        name: "1 MiB read",
        small: false,
        count: 8,
        run: |guest, count| guest.dd("if=/dev/vda of=/dev/null iflag=direct bs=1M", count),
    },
    Work {
        name: "1 MiB write",
        small: false,
        count: 8,
        run: |guest, count| guest.dd("if=/dev/zero of=/dev/vda oflag=direct bs=1M", count),
    },
];

pub const NETWORK_WORKS: [Work; 4] = [
    Work {
        name: "packet, in a ping and its reply",
        small: true,
        count: 500,
        run: |guest, count| {
            guest.sh(&format!(
                "ping -q -A -c {} {HOST_ADDRESS} | grep ' 0% packet loss'",
                count / 2
            ))
        },
    },
    Work {
        name: STREAM,
        small: true,
        count: 2000,
        run: |guest, count| {
            guest.sh(&format!("echo count {count} > pktgen/eth0 && echo start > pktgen/pgctrl && grep 'sofar: {count} ' pktgen/eth0"))
        },
    },
    Work {
        name: "1 MiB of TCP from the guest",
        small: false,
        count: 8,
        run: |guest, count| {
            guest.send(&format!("dd if=/dev/zero bs=1M count={count} status=none"));
            let mut large = BufReader::with_capacity(1 << 20, (&mut guest.shell).take(count << 20));
            io::copy(&mut large, &mut io::sink()).unwrap();
            guest.finish();
        },
    },
    Work {
        name: "1 MiB of TCP to the guest",
        small: false,
        count: 8,
        run: |guest, count| {
            guest.send(&format!(
                "echo go; dd of=/dev/null bs=1M count={count} iflag=fullblock status=none"
            ));
            guest.shell.skip_until(b'\n').unwrap();
            let block = vec![0; 1 << 20];
            (0..count).for_each(|_| guest.shell.get_mut().write_all(&block).unwrap());
            guest.finish();
        },
    },
];

/// A disk that is in the page cache.
pub fn image(scratch: &Scratch, name: &str) -> String {
    let path = scratch.path(name);
    fs::write(&path, vec![1; 10 << 20]).unwrap();
    path
}

/// A running guest. Its shell is on a socket, as kvmtool reads console input only from a terminal.
pub struct Session {
    shell: BufReader<TcpStream>,
    _vmm: Process,
}

impl Session {
    pub fn guest(network: &Network) -> Guest {
        // The stream is for a MAC address that is nobody's, so the host drops it at once.
        let stream = "echo add_device eth0 > pktgen/kpktgend_0; echo dst_mac 02:00:00:00:00:01 > pktgen/eth0";
        let job = format!(
            "{}; cd /proc/net; {stream}; {}",
            network.join(),
            network.call("sh")
        );
        Guest::new(&[DISK, NET, &["pktgen"]].concat(), &job)
    }

    pub fn start(vmm: Vmm, guest: &Guest, network: &Network, scratch: &Scratch) -> Self {
        let disk = image(scratch, vmm.name());
        let vmm = Process::spawn(&mut vmm.command(guest, Some(&disk)));
        Self {
            shell: BufReader::new(network.accept()),
            _vmm: vmm,
        }
    }

    pub fn cost(&mut self, work: &Work, meter: Meter) -> f64 {
        meter.each(work.count, |count| (work.run)(self, count))
    }

    fn send(&mut self, command: &str) {
        let line = format!("{command}; echo status $?\n");
        self.shell.get_mut().write_all(line.as_bytes()).unwrap();
    }

    fn finish(&mut self) {
        let mut lines = (&mut self.shell).lines().map(Result::unwrap);
        assert_eq!(
            lines.find(|line| line.starts_with("status")).unwrap(),
            "status 0"
        );
    }

    fn sh(&mut self, command: &str) {
        self.send(&format!("{{ {command}; }} > /dev/null"));
        self.finish();
    }

    fn dd(&mut self, operands: &str, count: u64) {
        self.sh(&format!("dd {operands} count={count} status=none"));
    }
}
