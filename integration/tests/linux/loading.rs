//! Boot loaders, and kernels that change between boots.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use integration::linux::{CMDLINE, Guest, Shell, on_host};
use integration::{Vm, files, temp_dir};

/// A disk whose one partition has Debian's kernel, the guest's initramfs and an `extlinux.conf`.
fn extlinux_disk(guest: &Guest, cmdline: &str) -> String {
    let (tree, disk) = (guest.path("boot"), guest.blank_disk("disk", 65));
    fs::create_dir_all(format!("{tree}/extlinux")).unwrap();
    fs::copy(files::linux(), format!("{tree}/Image")).unwrap();
    fs::copy(guest.initrd(), format!("{tree}/initrd")).unwrap();
    let menu = format!("label linux\n linux /Image\n initrd /initrd\n append {cmdline}\n");
    fs::write(format!("{tree}/extlinux/extlinux.conf"), menu).unwrap();
    on_host(&format!(
        "mke2fs -q -t ext4 -O ^has_journal -b 4096 -E offset=1048576 -d {tree} {disk} 64M"
    ));
    // In an MBR: bootable, of Linux's type, and the first sector and the length.
    let partition = [0x80, 0x83, 1 << 11, 64 << 11].map(u32::to_le_bytes);
    let file = File::options().write(true).open(&disk).unwrap();
    file.write_all_at(partition.as_flattened(), 446).unwrap();
    file.write_all_at(&[0x55, 0xaa], 510).unwrap();
    disk
}

mod on_server {
    use super::*;

    #[test]
    fn a_reset_loads_a_kernel_that_was_rewritten_in_place() {
        let dir = temp_dir();
        let kernel = dir.path().join("kernel").display().to_string();
        fs::copy(files::guest("devices"), &kernel).unwrap();
        let mut vm = Vm::start(&["--kernel", &kernel, "--cmdline", "idle"]);
        vm.wait_for("ready");

        fs::copy(files::built_in_guest(), &kernel).unwrap();
        let stale = vm.cli(&["backtrace"]).success();
        let refused = stale.stderr.contains("rewritten") && !stale.stdout.contains("+0x");
        assert!(refused, "{stale}");
        vm.cli(&["reset"]).success();
        vm.wait_for("idle: ready");
        assert_eq!(vm.cli(&["backtrace"]).success().stderr, "");

        on_host(&format!("zstd -c {} > {kernel}", files::guest("devices")));
        vm.cli(&["reset"]).success();
        vm.wait_for("ready");
        vm.send("q");
        vm.wait().success();
    }

    #[test]
    fn a_guest_that_makes_kvm_fail_is_told_its_pc() {
        let dir = temp_dir();
        let kernel = dir.path().join("kernel").display().to_string();
        // `lui a0, 0x40000` and `lw a1, 1(a0)`: KVM emulates no misaligned access outside RAM.
        let code = [0x4000_0537, 0x0015_2583].map(u32::to_le_bytes);
        fs::write(&kernel, code.as_flattened()).unwrap();
        integration::run(&["--kernel", &kernel]).failure(&["hart 0 at pc 0x80200004"]);
    }

    mod counted {
        use super::*;

        #[test]
        fn debians_u_boot_starts_linux_from_an_extlinux_disk() {
            // U-Boot copies this into the device tree, which it edits in place.
            let cmdline = format!("{CMDLINE} filler={}", "x".repeat(900));
            let guest = Guest::new(&[], "");
            let disk = extlinux_disk(&guest, &cmdline);
            let mut vm = Vm::start(&["--kernel", &files::u_boot(), "--disk", &disk]);
            // This spares the two seconds that U-Boot waits for a key.
            vm.wait_for("Net:");
            vm.send("\n\n\n\nboot\n");
            vm.ready();
            assert_eq!(vm.sh("cat /proc/cmdline"), cmdline);
        }
    }
}
