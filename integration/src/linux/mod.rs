//! Debian's kernel as a guest: an initramfs or an ext4 root with busybox, a shell on the console,
//! and a network.

mod network;
mod scratch;

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

pub use self::network::{GUEST_ADDRESS, HOST_ADDRESS, Network, TAP};
pub use self::scratch::Scratch;
use crate::{Process, Vm, files, temp_dir};

/// The modules that a guest needs to see its disks.
pub const DISK: &[&str] = &["virtio_mmio", "virtio_blk"];
/// The modules that it needs to reach a [`Network`].
pub const NET: &[&str] = &["virtio_mmio", "virtio_net"];
/// A command line that keeps the console for the shell, and ends the boot at a panic.
pub const CMDLINE: &str = "console=ttyS0 quiet panic=-1";
/// On a busy emulated host, the watchdogs would write over the shell's answers.
const PATIENT: &str = "nowatchdog rcupdate.rcu_cpu_stall_suppress=1";

/// Runs a shell command on the host, which must succeed, and returns its output.
#[track_caller]
pub fn on_host(command: &str) -> String {
    Process::run(Command::new("sh").args(["-ec", command]))
        .success()
        .stdout
}

/// The files of one Linux guest, which go when this is dropped.
pub struct Guest(TempDir);

impl Guest {
    /// Makes an initramfs that loads `modules` and what they need, runs the shell commands of
    /// `job`, and then serves [`Shell`].
    pub fn new(modules: &[&str], job: &str) -> Self {
        Self::with_programs(modules, &[], job)
    }

    /// The same, with some of the host's programs and their libraries, at their own paths.
    pub fn with_programs(modules: &[&str], programs: &[&str], job: &str) -> Self {
        let guest = Self(temp_dir());
        let tree = guest.tree("initramfs", job);
        for program in programs {
            on_host(&format!(
                "cp -L --parents {program} $(LD_TRACE_LOADED_OBJECTS=1 {program} | grep -o '/[^ ]*') {tree}"
            ));
        }
        if !modules.is_empty() {
            let (root, version) = (files::linux_root(), files::linux_version());
            let modules = modules.join(" ");
            let listed = on_host(&format!(
                "modprobe -d {root} -S {version} -C /dev/null --show-depends -a {modules}"
            ));
            let mut seen = Vec::new();
            for path in listed
                .lines()
                .filter_map(|line| line.strip_prefix("insmod "))
            {
                if !seen.contains(&path) {
                    fs::copy(
                        path.trim(),
                        format!("{tree}/modules/{:02}.ko.xz", seen.len()),
                    )
                    .unwrap();
                    seen.push(path);
                }
            }
        }
        on_host(&format!(
            "cd {tree}; busybox find . | cpio -o -H newc --quiet > {}",
            guest.initrd()
        ));
        guest
    }

    fn tree(&self, name: &str, job: &str) -> String {
        let tree = self.path(name);
        let top = Path::new(&tree);
        for folder in ["bin", "dev", "mnt", "modules", "proc", "sys", "tmp"] {
            fs::create_dir_all(top.join(folder)).unwrap();
        }
        fs::copy(files::busybox(), top.join("bin/busybox")).unwrap();
        fs::write(top.join("job"), job).unwrap();
        fs::write(top.join("init"), include_str!("init.sh")).unwrap();
        fs::set_permissions(top.join("init"), Permissions::from_mode(0o755)).unwrap();
        tree
    }

    /// The path of `name` in the guest's folder.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub fn initrd(&self) -> String {
        self.path("initrd")
    }

    /// Makes an empty, sparse disk image.
    pub fn blank_disk(&self, name: &str, mebibytes: u64) -> String {
        let path = self.path(name);
        File::create(&path)
            .unwrap()
            .set_len(mebibytes << 20)
            .unwrap();
        path
    }

    /// Makes a root file system, for the `ext4` module and `disk_root=/dev/vda`.
    pub fn ext4_root(&self, mebibytes: u64) -> String {
        let (tree, image) = (
            self.tree("root", ""),
            self.blank_disk("root.ext4", mebibytes),
        );
        on_host(&format!(
            "mke2fs -q -t ext4 -b 4096 -N 64 -m 0 -d {tree} {image}"
        ));
        image
    }

    /// Starts it under Hartbreak, with more words for its command line and more arguments.
    #[track_caller]
    pub fn start(&self, cmdline: &str, args: &[&str]) -> Vm {
        let (kernel, initrd, cmdline) = (
            files::linux(),
            self.initrd(),
            format!("{CMDLINE} {PATIENT} {cmdline}"),
        );
        Vm::start(
            &[
                &[
                    "--kernel",
                    &kernel,
                    "--initrd",
                    &initrd,
                    "--cmdline",
                    &cmdline,
                ],
                args,
            ]
            .concat(),
        )
    }
}

/// The shell on a [`Guest`]'s console.
pub trait Shell {
    /// Waits for the end of a boot.
    fn ready(&mut self);
    /// Types a command that must succeed, and returns its output.
    fn sh(&mut self, command: &str) -> String;
    /// Waits for a command that has been typed with [`Process::send`]: its status and its output.
    fn finish(&mut self) -> (u8, String);
}

impl Shell for Process {
    #[track_caller]
    fn ready(&mut self) {
        self.wait_for("[ready]");
    }

    #[track_caller]
    fn sh(&mut self, command: &str) -> String {
        self.send(format!("{command}\n"));
        let (status, output) = self.finish();
        assert_eq!(status, 0, "`{command}` failed: {output}");
        output
    }

    #[track_caller]
    fn finish(&mut self) -> (u8, String) {
        let mut lines = Vec::new();
        loop {
            let line = self.wait_for("");
            if let Some(status) = line.strip_prefix("[status ") {
                return (
                    status.trim_end_matches(']').parse().unwrap(),
                    lines.join("\n").trim().into(),
                );
            }
            lines.push(line);
        }
    }
}
