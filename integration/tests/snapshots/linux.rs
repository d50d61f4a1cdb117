//! Debian's kernel, saved and restored while it works a disk, and dumped.
//!
//! The quick runs are counted, as on a slow machine a nested guest's ticks can take all of its time.

use integration::Vm;
use integration::linux::{DISK, Guest, Shell, on_host};

use crate::Slot;

/// Two writers, each checking a changing pattern of its own past the page cache. They count their
/// rounds in files, and leave `/tmp/bad` at any difference.
const WORK: &str = r#"
work() {
    round=0
    while [ ! -e /tmp/enough ]; do
        round=$((round + 1))
        dd if=/dev/urandom of=/tmp/data$1 bs=64k count=2 status=none &&
            dd if=/tmp/data$1 of=/dev/vda bs=4k seek=$((32 * $1)) oflag=direct conv=fsync status=none &&
            dd if=/dev/vda bs=4k skip=$((32 * $1)) count=32 iflag=direct status=none |
            cmp - /tmp/data$1 || touch /tmp/bad
        echo $round >> /tmp/rounds$1
    done
}
work 0 &
work 1 &
"#;

fn work_through_cycles(cycles: usize) {
    let (guest, slot) = (Guest::new(DISK, WORK), Slot::new());
    let disk = guest.blank_disk("disk", 4);
    let mut vm = guest.start(
        "",
        &["--cpus", "2", "--disk", &disk, "--disable-ext", "pmu"],
    );
    vm.ready();
    let requests = |vm: &mut Vm| {
        let line =
            vm.sh("read -r reads _ _ _ writes _ < /sys/block/vda/stat; echo $((reads + writes))");
        line.parse::<u64>().unwrap()
    };
    for _ in 0..cycles {
        let before = requests(&mut vm);
        integration::eventually("the guest uses its disk", || requests(&mut vm) > before);
        slot.cycle(&mut vm);
    }
    vm.sh("touch /tmp/enough; wait; [ -s /tmp/rounds0 -a -s /tmp/rounds1 -a ! -e /tmp/bad ]");
    assert_eq!(
        vm.sh("sleep 0.1; dmesg -r | grep '^<[0-3]>' | grep -i 'vda\\|irq\\|oops'; true"),
        ""
    );
    let written = vm.sh("cat /tmp/data0 /tmp/data1 | md5sum");
    assert_eq!(
        on_host(&format!("head -c 256k {disk} | md5sum")).trim(),
        written
    );

    vm.send("reboot -f\n");
    assert_eq!(
        vm.wait().failure(&["rebooted", "--kernel"]).status.code(),
        Some(4)
    );
}

mod long {
    mod on_every_profile {
        #[test]
        fn linux_works_its_disk_through_twenty_cycles() {
            super::super::work_through_cycles(20);
        }
    }
}

mod counted {
    #[test]
    fn linux_works_its_disk_through_three_cycles() {
        super::work_through_cycles(3);
    }

    mod on_server {
        use std::process::Command;

        use integration::{Process, files};

        use super::super::*;

        #[test]
        fn drgn_lists_the_tasks_in_a_dump() {
            let (guest, slot) = (Guest::new(&[], "sleep 1000 & echo sleeper $!"), Slot::new());
            let mut vm = guest.start("", &["--cpus", "2"]);
            let sleeper = vm.wait_for("sleeper ").replace("sleeper ", "");
            vm.ready();
            vm.sh(&format!(
                "until grep -q sleep /proc/{sleeper}/comm; do :; done"
            ));
            vm.cli(&["dump", &slot.path()]).success();
            assert_eq!(vm.sh("echo alive"), "alive");
            drop(vm);

            let script = files::source("integration/tests/snapshots/tasks.py");
            let listed =
                Process::run(Command::new("python3").args([script, slot.path()])).success();
            let lines: Vec<_> = listed.stdout.lines().collect();
            assert_eq!(lines[0], files::linux_version());
            for task in ["1 init", "2 kthreadd", &format!("{sleeper} sleep")] {
                assert!(lines.contains(&task), "no {task} in {lines:?}");
            }
        }
    }
}
