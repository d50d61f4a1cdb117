//! Disks and taps that are unfit, busy, full or slow.

use std::fs;

use integration::{TempDir, Vm, temp_dir};

use crate::keyed;

fn image(bytes: &[u8]) -> (TempDir, String) {
    let dir = temp_dir();
    let path = dir.path().join("disk").display().to_string();
    fs::write(&path, bytes).unwrap();
    (dir, path)
}

/// Has the guest write a sector, and returns the request's status.
fn write(vm: &mut Vm) -> String {
    vm.send("wd");
    vm.wait_for("status")
}

#[test]
fn a_broken_chain_stops_the_disk_is_logged_sparingly_and_a_reset_mends_it() {
    let (_dir, disk) = image(&[0; 512]);
    let mut vm = keyed(&["--disk", &disk]);
    vm.send("b".repeat(100));
    assert_eq!(vm.wait_for("device"), "device 0x4f");
    assert_eq!(write(&mut vm), "status 0");
    vm.send("q");
    let log = vm.wait().success().stderr;
    assert!(
        log.contains(&disk) && log.contains("chain loops") && log.lines().count() < 20,
        "{log}"
    );
}

#[test]
fn memory_past_4_gib_reaches_the_disk_and_costs_nothing_until_touched() {
    let (_dir, disk) = image(&[0; 512]);
    let mut vm = keyed(&["--memory", "64G", "--disk", &disk]);
    assert_eq!(write(&mut vm), "status 0");
    assert_eq!(fs::read(&disk).unwrap(), [b'w'; 512]);
    let pages = fs::read_to_string(format!("/proc/{}/statm", vm.id())).unwrap();
    let resident: u64 = pages.split(' ').nth(1).unwrap().parse().unwrap();
    assert!(resident * 4096 < 32 << 20, "{resident} pages are resident");
}

mod on_server {
    use integration::run;

    use super::*;

    #[test]
    fn a_disk_has_one_writer_and_is_never_taken_for_a_log() {
        let (_dir, disk) = image(&[0; 512]);
        let mut writer = keyed(&["--disk", &disk]);
        run(&["--disk", &disk]).failure(&[&disk, "in use"]);
        writer.signal(libc::SIGKILL);
        writer.wait();
        run(&["--disk", &disk, "--disk", &disk]).failure(&["in use"]);
        run(&["--disk", &disk, "--serial", &disk]).failure(&[&disk]);

        let read_only = format!("{disk},ro");
        let mut reader = keyed(&["--disk", &read_only]);
        run(&["--disk", &read_only]).success();
        assert_eq!(write(&mut reader), "status 1");
        assert_eq!(fs::read(&disk).unwrap(), [0; 512]);
    }

    #[test]
    fn qcow2_and_a_missing_tap_are_refused_with_the_command_that_helps() {
        let (_dir, disk) = image(b"QFI\xfb\0\0\0\x03");
        run(&["--disk", &disk]).failure(&[&format!("qemu-img convert -f qcow2 -O raw '{disk}'")]);
        run(&["--net", "tap=no-such-tap"]).failure(&["no-such-tap", "ip tuntap add"]);
    }

    mod as_root {
        use integration::json;
        use integration::linux::{Network, Scratch, TAP, on_host};

        use super::*;

        #[test]
        fn a_frozen_disk_delays_nothing_else_and_a_full_one_is_an_io_error() {
            let scratch = Scratch::new(8);
            let (disk, folder) = (scratch.path("disk"), scratch.path(""));
            on_host(&format!("truncate -s 1M {disk}"));
            let mut vm = keyed(&["--disk", &disk]);
            let mut qmp = vm.qmp();

            on_host(&format!("fsfreeze --freeze {folder}"));
            vm.send("w");
            vm.wait_for("submitted");
            qmp.call(
                "inject-sse",
                json!({"event": "local-software", "hart": 0, "wait": true, "timeout": 150}),
            );
            for command in ["stop", "cont", "system_reset"] {
                qmp.call(command, json!({}));
            }
            vm.wait_for("ready");
            assert_eq!(fs::read(&disk).unwrap()[0], 0, "the write was not held up");
            on_host(&format!("fsfreeze --unfreeze {folder}"));
            assert_eq!(write(&mut vm), "status 0");

            on_host(&format!(
                "cd {folder}; fallocate -p -l 1M disk; sync; ! cat /dev/zero > filler; sync; ! cat /dev/zero >> filler"
            ));
            assert_eq!(write(&mut vm), "status 1");
            vm.wait_for_stderr("No space left");
            fs::remove_file(scratch.path("filler")).unwrap();
            assert_eq!(write(&mut vm), "status 0");
        }

        #[test]
        fn a_block_device_serves_unless_it_is_mounted() {
            let scratch = Scratch::new(8);
            let mounted = on_host(&format!("findmnt -no SOURCE {}", scratch.path("")));
            run(&["--disk", mounted.trim()]).failure(&["in use", "mounted"]);

            let (_dir, disk) = image(&[0; 4096]);
            let device = on_host(&format!("losetup -f; losetup -f {disk}"));
            let mut vm = keyed(&["--disk", device.trim()]);
            // The device goes once its last user has closed it.
            on_host(&format!("losetup -d {device}"));
            assert_eq!(write(&mut vm), "status 0");
            assert_eq!(fs::read(&disk).unwrap()[..512], [b'w'; 512]);
        }

        #[test]
        fn a_tap_has_one_user_whose_thread_is_sandboxed() {
            let (_network, net) = (Network::enter(), format!("tap={TAP}"));
            let mut first = keyed(&["--net", &net]);
            first.send("r");
            first.wait_for("ready");
            let threads = format!("/proc/{}/task/*/status", first.id());
            let status = format!("cat $(grep -l '^Name:.net$' {threads})");
            assert!(on_host(&status).contains("Seccomp:\t2"));
            run(&["--net", &net]).failure(&[TAP, "another process"]);
            run(&["--net", "tap=lo"]).failure(&["not a single-queue tap"]);
        }
    }
}
