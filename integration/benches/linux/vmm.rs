//! The same guest under each VMM. All get virtio-mmio, a raw image through the host's page cache,
//! and a tap without vhost. None is sandboxed.

use std::process::Command;

use integration::files;
use integration::linux::{CMDLINE, Guest, TAP};

#[derive(Clone, Copy)]
pub enum Vmm {
    Hartbreak,
    Qemu,
    Kvmtool,
}

impl Vmm {
    /// Ours, and then the peers that are at hand.
    pub fn all() -> &'static [Self] {
        match files::kvmtool() {
            Some(_) => &[Self::Hartbreak, Self::Qemu, Self::Kvmtool],
            None => &[Self::Hartbreak, Self::Qemu],
        }
    }

    pub fn name(self) -> &'static str {
        ["Hartbreak", "QEMU", "kvmtool"][self as usize]
    }

    /// Boots `guest`. With a disk, it gets the tap too.
    pub fn command(self, guest: &Guest, disk: Option<&str>) -> Command {
        let (program, basics, [kernel, initrd, cmdline]) = match self {
            Self::Hartbreak => (
                files::hartbreak(),
                "run --memory 256M --no-sandbox",
                ["--kernel", "--initrd", "--cmdline"],
            ),
            Self::Qemu => (
                "qemu-system-riscv64".into(),
                "-M virt,aia=aplic-imsic -accel kvm -cpu host -m 256M -nodefaults -display none -serial stdio -global virtio-mmio.force-legacy=false",
                ["-kernel", "-initrd", "-append"],
            ),
            Self::Kvmtool => (
                files::kvmtool().unwrap(),
                "run --cpus 1 --mem 256 --console serial --virtio-transport mmio",
                ["--kernel", "--initrd", "--params"],
            ),
        };
        let devices = match (self, disk) {
            (Self::Hartbreak, Some(disk)) => format!("--disk {disk} --net tap={TAP}"),
            (Self::Qemu, Some(disk)) => format!(
                "-drive if=none,id=disk,format=raw,file={disk} -device virtio-blk-device,drive=disk \
                 -netdev tap,id=net,ifname={TAP},script=no,downscript=no -device virtio-net-device,netdev=net"
            ),
            (Self::Kvmtool, Some(disk)) => format!("--disk {disk} --network mode=tap,tapif={TAP}"),
            (Self::Kvmtool, None) => "--network mode=none".into(),
            (_, None) => String::new(),
        };
        let mut command = Command::new(program);
        command
            .args(basics.split(' '))
            .args(devices.split_whitespace());
        command.args([
            kernel,
            &files::linux(),
            initrd,
            &guest.initrd(),
            cmdline,
            CMDLINE,
        ]);
        // kvmtool keeps its sockets there.
        command.env("HOME", guest.path(""));
        command
    }
}
