//! Memory never goes back over a block device that has changed, although such a disk has no time.

mod on_server {
    mod as_root {
        use std::fs::File;
        use std::os::fd::AsRawFd;
        use std::os::unix::fs::FileExt;

        use integration::linux::on_host;

        use crate::{Slot, expect_events, idle};

        /// A loop device with a number that no other test has.
        struct Loop(String);

        impl Loop {
            fn over(image: &str) -> Self {
                const LOOP_CTL_ADD: libc::Ioctl = 0x4c80;
                let number = 1000 + std::process::id() % 100_000;
                let control = File::open("/dev/loop-control").unwrap();
                // SAFETY: the descriptor is open, and no pointer is passed.
                unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_ADD, u64::from(number)) };
                on_host(&format!("losetup /dev/loop{number} {image}"));
                Self(format!("/dev/loop{number}"))
            }
        }

        impl Drop for Loop {
            fn drop(&mut self) {
                on_host(&format!("losetup -d {} || true", self.0));
            }
        }

        #[test]
        fn a_device_too_large_to_read_is_restored_only_on_the_users_word() {
            let slot = Slot::new();
            on_host(&format!("truncate -s 17G {}", slot.beside("image")));
            let device = Loop::over(&slot.beside("image"));
            slot.put(&mut idle(&["--disk", &device.0]));
            let mut vm = slot.restore(&["--disk", &device.0, "--paused"]);
            let refusal = vm.wait_for_stderr("");
            assert!(refusal.contains(",unchanged"), "{refusal}");
            vm.wait().failure(&["cannot tell"]);

            let vouched = format!("{},unchanged", device.0);
            expect_events(&mut slot.restore(&["--disk", &vouched]));
            on_host(&format!("echo x > {}", device.0));
            slot.restore(&["--disk", &vouched])
                .wait()
                .failure(&["has changed"]);
        }

        mod counted {
            use integration::linux::{DISK, Guest, Shell};
            use integration::{Vm, eventually, json};

            use super::*;

            /// 8 MiB, with ext4 in a partition from 1 MiB on.
            fn partitioned(guest: &Guest) -> String {
                let image = guest.blank_disk("image", 8);
                let file = File::options().write(true).open(&image).unwrap();
                let entry = [0, 0x83, 2048, 14336].map(u32::to_le_bytes);
                file.write_all_at(entry.as_flattened(), 446).unwrap();
                file.write_all_at(&[0x55, 0xaa], 510).unwrap();
                on_host(&format!("mke2fs -Fq -t ext4 -E offset=1048576 {image} 7M"));
                image
            }

            #[test]
            fn ext4_in_a_partition_survives_a_sweep_and_refuses_a_stale_restore() {
                let guest = Guest::new(&[DISK, &["ext4"]].concat(), "");
                let (slot, image) = (Slot::new(), partitioned(&guest));
                let device = Loop::over(&image);
                let disk = ["--disk", &device.0];
                let mut vm = guest.start("", &[&disk[..], &["--disable-ext", "pmu"]].concat());
                vm.ready();
                vm.sh("mount -t ext4 /dev/vda1 /mnt && sync");
                slot.put(&mut vm);
                let mut vm: Vm = slot.restore(&[&disk[..], &["--paused"]].concat());

                // A VM that was paused is due to be rolled back, whatever the sweep finds.
                let (mut client, mut other) = (vm.qmp(), vm.qmp());
                let ranges = json!([{"address": 0xffff_ffff_8000_0000_u64, "length": 2}]);
                let sweep = json!({"event": "local-software", "ranges": ranges, "timeout": 80_000, "job-id": "j"});
                client.send(json!({"execute": "sweep-sse", "arguments": sweep}).to_string());
                vm.sh("mkdir /mnt/during && seq 9999 > /mnt/during/file && sync");
                other.call("job-cancel", json!({"id": "j"}));
                let reply = client.result().unwrap();
                assert!(
                    reply["cut-short"].to_string().contains("has written"),
                    "{reply}"
                );
                assert_eq!(reply["rollbacks"], 0);
                other.call("cont", json!({}));
                vm.sh("mkdir /mnt/after && [ -s /mnt/during/file ] && umount /mnt");
                other.call("quit", json!({}));
                vm.wait().success();
                on_host(&format!("e2fsck -fn '{image}?offset=1048576'"));

                let mut vm = slot.restore(&disk);
                vm.send("echo restored\n");
                eventually("it ends or answers", || {
                    !vm.is_running() || !vm.stdout().is_empty()
                });
                assert_eq!(vm.stdout(), "");
                vm.wait().failure(&[&device.0, "has changed"]);
            }
        }
    }
}
