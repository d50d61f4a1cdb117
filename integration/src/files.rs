//! Where things are. Paths are text, so that they fit in a list of arguments.

use std::env;
use std::fs;

use crate::not_run;

/// A setting that xtask passes down.
pub(crate) fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run this with `cargo xtask test`"))
}

fn staged(name: &str) -> String {
    format!("{}/{name}", setting("HARTBREAK_FILES"))
}

/// The binary under test.
pub fn hartbreak() -> String {
    staged("bin/hartbreak")
}

/// The binary that users get, with `.deb` or `.tar.gz` added for a package of it. They are built
/// only for tests in a module named `dist`.
pub fn dist() -> String {
    staged("dist/hartbreak")
}

/// The VMM's build script, a program for the machine on which `outside` tests run.
pub fn build_script() -> String {
    staged("tests/build-script")
}

/// The ELF file of the guest inside that binary.
pub fn built_in_guest() -> String {
    guest("built-in")
}

/// One of the small guests in `integration/guests/src/bin`.
pub fn guest(name: &str) -> String {
    staged(&format!("guests/{name}"))
}

/// Debian's riscv64 Linux 6.12, as an Image file.
pub fn linux() -> String {
    format!("{}/Image", linux_root())
}

/// That kernel's folder, with `config` and `lib/modules`, as `modprobe --dirname` takes it.
pub fn linux_root() -> String {
    setting("HARTBREAK_LINUX")
}

/// That kernel's version, as `modprobe --set-version` takes it.
pub fn linux_version() -> String {
    let mut versions = fs::read_dir(format!("{}/lib/modules", linux_root())).unwrap();
    let version = versions.next().unwrap().unwrap().file_name();
    version.into_string().unwrap()
}

/// That kernel's ELF file, with debugging information. It is fetched only for tests in a module
/// named `debug_info`.
pub fn vmlinux() -> String {
    format!("{}/vmlinux", debug_info())
}

/// The folder of that file, which also has `usr/bin/crash`, its libraries, and `vmlinux-indexed`,
/// a copy that crash opens far sooner.
pub fn debug_info() -> String {
    setting("HARTBREAK_DEBUG_INFO")
}

/// Debian's U-Boot for supervisor mode, as a flat file.
pub fn u_boot() -> String {
    setting("HARTBREAK_U_BOOT")
}

/// Debian's static riscv64 busybox.
pub fn busybox() -> String {
    format!("{}/usr/bin/busybox", setting("HARTBREAK_DEBIAN"))
}

/// A file of this repository, by its path from the top.
pub fn source(path: &str) -> String {
    format!("{}/../{path}", env!("CARGO_MANIFEST_DIR"))
}

/// The file given with `--OPTION PATH`, if any.
fn given(option: &str) -> Option<String> {
    let path = staged(&format!("given/{option}"));
    fs::exists(&path).unwrap().then_some(path)
}

/// kvm-unit-tests' `sbi.flat`. Without it, the test is reported as not run.
pub fn sbi_flat() -> String {
    given("sbi-flat").unwrap_or_else(|| not_run("needs --sbi-flat PATH"))
}

/// A static riscv64 kvmtool, if `--kvmtool` names one.
pub fn kvmtool() -> Option<String> {
    given("kvmtool")
}
