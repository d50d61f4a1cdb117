//! Debian's unmodified kernel. A boot is dear under emulation, so each one checks many things.
//!
//! The quick runs are counted: on a busy machine, a nested guest's timer ticks can take all of its
//! time. The long runs do the same by the wall clock, with harts that truly run side by side.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use integration::linux::{DISK, Guest, NET, Network, Shell, TAP};
use integration::{Vm, place};

use crate::numbered_lines;

/// Bytes in which a misplaced, repeated or lost piece shows.
fn pattern(bytes: usize) -> Vec<u8> {
    let mut data = vec![0; bytes];
    for (word, index) in data.as_chunks_mut().0.iter_mut().zip(1u64..) {
        *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    data
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}

/// Takes the last hart offline and back, and runs something on it.
fn replug(vm: &mut Vm, harts: usize) {
    let last = harts - 1;
    let online = format!("/sys/devices/system/cpu/cpu{last}/online");
    assert_eq!(
        vm.sh(&format!("echo 0 > {online} && nproc")),
        last.to_string()
    );
    let mut qmp = vm.qmp();
    let mut told = |event| {
        qmp.call("query-sse", integration::json!({}));
        while qmp.event(event)["data"]["hart"] != last {}
    };
    told("HART_STOPPED");
    vm.sh(&format!("echo 1 > {online} && taskset -c {last} true"));
    told("HART_STARTED");
}

/// From the network to an ext4 root, and after a reboot back again.
fn whole_life(harts: usize, bytes: usize) {
    let network = Network::enter();
    let guest = Guest::new(&[DISK, NET, &["ext4"]].concat(), "");
    let (root, net) = (
        guest.ext4_root(160),
        format!("tap={TAP},mac=52:54:00:12:34:56"),
    );
    let mut vm = guest.start(
        "disk_root=/dev/vda",
        &["--cpus", &harts.to_string(), "--disk", &root, "--net", &net],
    );
    let data = pattern(bytes);

    vm.ready();
    assert_eq!(vm.sh("nproc"), harts.to_string());
    vm.sh("grep '^/dev/vda / ext4 rw' /proc/mounts");
    assert_eq!(
        vm.sh("cat /sys/class/net/eth0/address"),
        "52:54:00:12:34:56"
    );
    // Bit 0 is checksum offload; 7 and 11 are segmentation, to the guest and from it.
    let features = vm
        .sh("cat /sys/class/net/eth0/device/features")
        .into_bytes();
    assert_eq!([0, 7, 11].map(|bit| features[bit]), *b"111");
    if harts > 1 {
        replug(&mut vm, harts);
    }
    vm.send(format!(
        "{} && {}\n",
        network.join(),
        network.call("dd of=/data bs=1M status=none")
    ));
    network.accept().write_all(&data).unwrap();
    assert_eq!(vm.finish().0, 0);
    let mut qmp = vm.qmp();
    vm.send("mount -o remount,ro / && reboot -f\n");
    assert_eq!(qmp.event("RESET")["data"]["guest"], true);

    vm.ready();
    assert_eq!(vm.sh("crc32 < /data"), checksum(&data));
    vm.send(format!(
        "{} && {}\n",
        network.join(),
        network.call("dd if=/data bs=1M status=none")
    ));
    let mut returned = Vec::with_capacity(data.len());
    network.accept().read_to_end(&mut returned).unwrap();
    assert!(
        returned == data,
        "{} bytes came back changed",
        returned.len()
    );
    assert_eq!(vm.finish().0, 0);
    vm.send("poweroff -f\n");
    assert_eq!(qmp.event("SHUTDOWN")["data"]["reason"], "guest-shutdown");
    assert_eq!(vm.wait().success().stderr, "");
}

fn one_hart() {
    let guest = Guest::new(&[DISK, &["virtio_rng"]].concat(), "");
    let (disk, read_only) = (guest.blank_disk("disk", 6 << 10), guest.path("read-only"));
    fs::write(&read_only, "read me\n").unwrap();
    let mut vm = guest.start("", &["--disk", &disk, "--disk", &format!("{read_only},ro")]);
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let started = now();
    vm.ready();

    let date: u64 = vm.sh("date +%s").parse().unwrap();
    assert!(
        (started - 1..=now() + 1).contains(&date),
        "the guest says {date}"
    );
    let draw = "head -c 1000 /dev/hwrng | crc32";
    assert_ne!(vm.sh(draw), vm.sh(draw));
    assert_eq!(
        vm.sh("head -n 1 /dev/vdb; cat /sys/block/vdb/ro"),
        "read me\n1"
    );

    let paste = numbered_lines(if place::long() { 20_000 } else { 100 });
    vm.send(format!("head -c {} | crc32\n{paste}", paste.len()));
    assert_eq!(vm.finish(), (0, checksum(paste.as_bytes())));

    assert_eq!(vm.sh("cat /sys/block/vda/queue/write_cache"), "write back");
    vm.sh("echo flushed | dd of=/dev/vda bs=1M seek=5000 conv=fsync");
    vm.signal(libc::SIGKILL);
    vm.wait();
    let mut found = [0; 8];
    File::open(disk)
        .unwrap()
        .read_exact_at(&mut found, 5000 << 20)
        .unwrap();
    assert_eq!(&found, b"flushed\n");
}

fn eight_harts() {
    let guest = Guest::new(DISK, "");
    let (disk, data) = (guest.path("disk"), pattern(256 << 10));
    fs::write(&disk, &data).unwrap();
    let mut vm = guest.start("", &["--cpus", "8", "--disk", &disk, "--on-reset", "exit"]);
    vm.ready();
    let read = "taskset -c $hart dd if=/dev/vda bs=16k iflag=direct status=none | crc32";
    let sums = vm.sh(&format!("for hart in $(seq 0 7); do {read} & done; wait"));
    assert_eq!(sums, vec![checksum(&data); 8].join("\n"));
    replug(&mut vm, 8);
    vm.send("echo c > /proc/sysrq-trigger\n");
    let outcome = vm.wait();
    assert!(
        outcome.status.code() == Some(4) && outcome.stdout.contains("Kernel panic"),
        "{outcome}"
    );
}

/// Counted mode has one CPU, where no hart can miss an interrupt by moving to another.
mod on_server {
    mod on_both_kernels {
        mod as_root {
            #[test]
            fn four_harts_move_8_mb_by_the_wall_clock() {
                crate::debian::whole_life(4, 8_000_000);
            }
        }
    }
}

mod counted {
    #[test]
    fn one_hart_knows_the_date_takes_a_paste_and_keeps_what_it_flushed() {
        super::one_hart();
    }

    #[test]
    fn eight_harts_share_a_disk_and_a_panic_ends_the_run() {
        super::eight_harts();
    }

    mod as_root {
        #[test]
        fn four_harts_move_100_mb_over_net_and_disk_across_a_reboot() {
            crate::debian::whole_life(4, 100_000_000);
        }
    }
}

mod long {
    use integration::linux::{CMDLINE, on_host};
    use integration::{files, run};

    use super::*;

    #[test]
    fn one_hart_and_eight_by_the_wall_clock() {
        one_hart();
        eight_harts();
    }

    mod as_root {
        #[test]
        fn one_four_and_eight_harts_move_100_mb() {
            for harts in [1, 4, 8] {
                crate::debian::whole_life(harts, 100_000_000);
            }
        }
    }

    #[test]
    fn compressed_kernels_boot() {
        let guest = Guest::new(&[], "poweroff -f");
        for compress in ["busybox gzip", "zstd -1"] {
            let (kernel, initrd) = (guest.path("vmlinuz"), guest.initrd());
            on_host(&format!("{compress} < {} > {kernel}", files::linux()));
            run(&[
                "--kernel",
                &kernel,
                "--initrd",
                &initrd,
                "--cmdline",
                CMDLINE,
                "--on-reset",
                "exit",
            ])
            .success();
        }
    }

    #[test]
    fn memory_past_4_gib_is_used_and_the_pmu_can_be_hidden() {
        let guest = Guest::new(&[], "");
        let mut vm = guest.start("", &["--memory", "5G", "--disable-ext", "pmu"]);
        vm.ready();
        vm.sh("grep '^0*8.*-1bfffefff : System RAM' /proc/iomem");
        vm.sh("! dmesg | grep 'SBI PMU extension'");
    }
}
