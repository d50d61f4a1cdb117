//! What the emulated host is made of: the emulator, a root file system, a kernel and firmware.

use std::env::{self, consts::ARCH};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::debian::Archive;
use crate::process::Run;
use crate::{cache, system};

const STABLE: &str = "trixie";
const UNSTABLE: &str = "sid";

/// The programs that tests and benchmarks find in the host. Add to it freely.
pub const PACKAGES: &[&str] = &[
    "bash",
    "bpftool",
    "busybox-static",
    "coreutils",
    "cpio",
    "dash",
    "device-tree-compiler",
    "e2fsprogs",
    "gdb-multiarch",
    "iproute2",
    "kmod",
    "linux-perf",
    "python3",
    "python3-drgn",
    "qemu-system-riscv",
    "strace",
    "util-linux",
    "zstd",
];

/// What `init.sh` loads before it can reach the other modules.
const BOOT_MODULES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p", "kvm"];

/// The one file or folder in `dir` whose name starts with `prefix`.
fn find(dir: &Path, prefix: &str) -> Result<PathBuf> {
    let mut files = fs::read_dir(dir)?.flatten();
    let file = files.find(|file| file.file_name().to_string_lossy().starts_with(prefix));
    let file = file.with_context(|| format!("{} holds no {prefix}*", dir.display()))?;
    Ok(file.path())
}

/// Debian's programs for this machine, with their own libraries, so that they run on any release.
struct Programs(PathBuf);

impl Programs {
    fn get(name: &str, suite: &str, packages: &[&str]) -> Result<Self> {
        let entry = cache::entry(name, (suite, ARCH, packages), |dir| {
            let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
            Archive::open(suite, architecture.trim())?.unpack_with_dependencies(packages, dir)?;
            // Emulators of other architectures are most of the size.
            for file in fs::read_dir(dir.join("usr/bin"))? {
                let file = file?;
                let name = file.file_name().to_string_lossy().into_owned();
                if name.starts_with("qemu-") && !name.ends_with("riscv64") {
                    fs::remove_file(file.path())?;
                }
            }
            Ok(())
        });
        entry.map(Self)
    }

    /// One of them, which ends when the calling thread does.
    fn command(&self, name: &str) -> Result<Command> {
        // Debian 12's packages use both folders.
        let libraries =
            ["lib", "usr/lib"].map(|lib| self.0.join(format!("{lib}/{ARCH}-linux-gnu")));
        let loader = find(&libraries[0], "ld-linux").or_else(|_| find(&libraries[1], "ld-linux"));
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "TERM"]).arg(loader?);
        command
            .arg("--library-path")
            .arg(env::join_paths(libraries)?);
        command.arg(self.0.join("usr/bin").join(name));
        Ok(command)
    }
}

/// QEMU 10.0.2. Debian 13's 10.0.13 cannot enable the counter-overflow interrupt.
pub struct Emulator(Programs);

impl Emulator {
    pub fn get() -> Result<Self> {
        let packages = ["qemu-system-riscv", "qemu-user"];
        // Debian 12 has no riscv64 port.
        let suite = if ARCH == "riscv64" {
            UNSTABLE
        } else {
            "bookworm-backports"
        };
        Programs::get("emulator", suite, &packages).map(Self)
    }

    /// The emulator of whole machines, with no default device.
    pub fn system(&self) -> Result<Command> {
        let mut qemu = self.0.command("qemu-system-riscv64")?;
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        qemu.args(["-display", "none"]);
        Ok(qemu)
    }

    /// The emulator of single Linux programs.
    pub fn user(&self) -> PathBuf {
        self.0.0.join("usr/bin/qemu-riscv64")
    }

    /// The firmware that the host boots from.
    pub fn firmware(&self) -> PathBuf {
        self.0
            .0
            .join("usr/share/qemu/opensbi-riscv64-generic-fw_dynamic.bin")
    }
}

/// What only Debian's unstable suite has.
fn unstable() -> Result<PathBuf> {
    let packages = ["opensbi", "python3-qemu-qmp"];
    cache::entry("unstable", (UNSTABLE, packages), |dir| {
        Archive::open(UNSTABLE, "riscv64")?.unpack(&packages, dir)?;
        compile_python(dir)
    })
}

/// An OpenSBI that implements the ratified SSE extension.
pub fn oracle_firmware() -> Result<PathBuf> {
    Ok(unstable()?.join("usr/lib/riscv64-linux-gnu/opensbi/generic/fw_dynamic.bin"))
}

/// Where Python finds `qemu.qmp`.
pub fn python_path() -> Result<PathBuf> {
    Ok(unstable()?.join("usr/lib/python3/dist-packages"))
}

/// U-Boot for QEMU's `virt` machine, in supervisor mode.
pub fn u_boot() -> Result<PathBuf> {
    let entry = cache::entry("u-boot", STABLE, |dir| {
        let path = "./usr/lib/u-boot/qemu-riscv64_smode/u-boot.bin";
        Archive::open(STABLE, "riscv64")?.unpack_file("u-boot-qemu", path, &dir.join("u-boot.bin"))
    });
    Ok(entry?.join("u-boot.bin"))
}

/// A folder with the `vmlinux` of the stable kernel, and a riscv64 root with `crash` to read it.
/// The download is a gigabyte.
pub fn debug_info() -> Result<PathBuf> {
    // An emulated crash takes many minutes to start without an index of the debugging information,
    // and with the assembler's 100,000 labels, which it hashes in quadratic time.
    const INDEX: &str = "gdb -nx -batch -ex 'save gdb-index .' vmlinux && \
                         riscv64-linux-gnu-objcopy --add-section .gdb_index=vmlinux.gdb-index \
                         --wildcard -N '$*' -N '*.L*' vmlinux vmlinux-indexed";
    let version = version(&Kernel::Stable.files()?)?;
    cache::entry("debug-info", (STABLE, &version, INDEX), |dir| {
        let archive = Archive::open(STABLE, "riscv64")?;
        archive.unpack_with_dependencies(&["crash"], dir)?;
        let package = format!("linux-image-{version}-dbg");
        let path = format!("./usr/lib/debug/boot/vmlinux-{version}");
        let unpacked = archive.unpack_file(&package, &path, &dir.join("vmlinux"));
        unpacked.context("if Debian has replaced this kernel, delete the cache")?;
        system::install(&["binutils-riscv64-linux-gnu", "gdb"])?;
        Command::new("sh")
            .args(["-c", INDEX])
            .current_dir(dir)
            .run()
    })
}

/// The riscv64 root file system.
pub fn root() -> Result<PathBuf> {
    cache::entry("root", (STABLE, PACKAGES), |dir| {
        Archive::open(STABLE, "riscv64")?.unpack_with_dependencies(PACKAGES, dir)?;
        fs::create_dir_all(dir.join("usr/lib/modules"))?;
        compile_python(dir)
    })
}

/// Byte-compiles here what the host would otherwise compile at every start of Python.
fn compile_python(root: &Path) -> Result<()> {
    let programs = Programs::get("python", STABLE, &["python3"])?;
    let mut python = programs.command("python3")?;
    python.env("PYTHONHOME", programs.0.join("usr"));
    python.args(["-m", "compileall", "-q"]);
    python.arg(root.join("usr/lib")).run()
}

/// One of Debian's kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Kernel {
    /// Debian 13's Linux 6.12
    #[default]
    #[value(name = "6.12")]
    Stable,
    /// Debian unstable's Linux 7, which is preemptible
    #[value(name = "7")]
    Unstable,
}

impl Kernel {
    /// A folder with `Image`, `config` and `lib/modules/VERSION`.
    pub fn files(self) -> Result<PathBuf> {
        let suite = match self {
            Self::Stable => STABLE,
            Self::Unstable => UNSTABLE,
        };
        cache::entry("linux", suite, |dir| {
            system::install(&["kmod"])?;
            let archive = Archive::open(suite, "riscv64")?;
            let packages = archive.dependencies("linux-image-riscv64")?;
            let packages = packages.iter().map(String::as_str);
            let packages = packages.filter(|p| p.starts_with("linux-") && p.ends_with("-riscv64"));
            archive.unpack(&packages.collect::<Vec<_>>(), dir)?;
            fs::rename(dir.join("usr/lib"), dir.join("lib"))?;
            let boot = match self {
                Self::Stable => dir.join("boot"),
                Self::Unstable => dir.join("lib/modules").join(version(dir)?),
            };
            fs::copy(find(&boot, "vmlinu")?, dir.join("Image"))?;
            fs::copy(find(&boot, "config")?, dir.join("config"))?;
            let mut depmod = Command::new("/sbin/depmod");
            depmod.arg("--basedir").arg(dir).arg(version(dir)?).run()
        })
    }

    /// The initramfs that boots this kernel as the host.
    pub fn initramfs(self) -> Result<PathBuf> {
        const INIT: &str = include_str!("init.sh");
        let (kernel, root) = (self.files()?, root()?);
        let entry = cache::entry("initramfs", (INIT, BOOT_MODULES, &kernel, &root), |dir| {
            system::install(&["cpio", "kmod", "xz-utils"])?;
            let tree = dir.join("tree");
            fs::create_dir_all(tree.join("boot"))?;
            fs::copy(root.join("usr/bin/busybox"), tree.join("boot/busybox"))?;
            fs::write(tree.join("init"), INIT)?;
            fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
            unpack_boot_modules(&kernel, &tree.join("boot"))?;
            let archive = "find . | cpio --quiet -o -H newc -R 0:0 >../initramfs";
            let mut shell = Command::new("sh");
            shell.args(["-c", archive]).current_dir(&tree).run()?;
            Ok(fs::remove_dir_all(tree)?)
        });
        Ok(entry?.join("initramfs"))
    }
}

fn version(kernel: &Path) -> Result<String> {
    let modules = find(&kernel.join("lib/modules"), "")?;
    let version = modules.file_name().unwrap_or_default();
    Ok(version.to_string_lossy().into_owned())
}

/// Leaves the boot modules in `dir`, decompressed and numbered in the order to load them.
fn unpack_boot_modules(kernel: &Path, dir: &Path) -> Result<()> {
    let mut modprobe = Command::new("/sbin/modprobe");
    modprobe.arg("--dirname").arg(kernel);
    modprobe.args(["--set-version", &version(kernel)?, "--config", "/dev/null"]);
    modprobe.args(["--show-depends", "--all"]);
    let steps = modprobe.args(BOOT_MODULES).read()?;
    let mut seen = Vec::new();
    for module in steps.lines().filter_map(|s| s.strip_prefix("insmod ")) {
        if !seen.contains(&module) {
            let file = File::create(dir.join(format!("{:02}.ko", seen.len())))?;
            let mut xz = Command::new("xzcat");
            xz.arg(module.trim()).stdout(file).read()?;
            seen.push(module);
        }
    }
    Ok(())
}
