//! Cargo, set up to build for RISC-V on stable Rust.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::process::{Run, installed};
use crate::{cache, system};

/// The target of the VMM and of the tests.
pub const LINUX: &str = "riscv64gc-unknown-linux-gnu";
/// The target of the guests.
pub const BARE: &str = "riscv64gc-unknown-none-elf";

/// The Debian package whose C library is linked in.
pub const LIBC_PACKAGE: &str = if cfg!(target_arch = "riscv64") {
    "libc6-dev"
} else {
    "libc6-dev-riscv64-cross"
};

/// For each target, the crate under `library/` that pulls in all it needs, and its features.
const LIBRARIES: [(&str, &str, &str); 2] = [
    (LINUX, "sysroot", "backtrace panic-unwind"),
    (BARE, "alloc", "compiler-builtins-mem"),
];

/// A cargo command for which both RISC-V targets work.
///
/// The settings are environment variables, so that they reach the cargo that a build script starts.
pub fn cargo() -> Result<Command> {
    cargo_linking(false)
}

/// The same, with a choice of how programs get the C library.
pub fn cargo_linking(dynamic: bool) -> Result<Command> {
    let mut cargo = Command::new("cargo");
    // For the bridge's BPF programs.
    system::install(&["clang"])?;
    if !cfg!(target_arch = "riscv64") {
        system::install(&["gcc-riscv64-linux-gnu", LIBC_PACKAGE])?;
        cargo.env(variable(LINUX, "LINKER"), "riscv64-linux-gnu-gcc");
    }
    let sysroot = private_sysroot()?.map(|dir| format!("--sysroot={}", dir.display()));
    let sysroot = sysroot.unwrap_or_default();
    let linking = if dynamic {
        ""
    } else {
        "-Ctarget-feature=+crt-static"
    };
    for (target, flags) in [(LINUX, linking), (BARE, "")] {
        for tool in ["RUSTFLAGS", "RUSTDOCFLAGS"] {
            cargo.env(variable(target, tool), format!("{sysroot} {flags}"));
        }
    }
    // Either of these would replace the flags above.
    cargo.env_remove("RUSTFLAGS");
    cargo.env_remove("CARGO_ENCODED_RUSTFLAGS");
    Ok(cargo)
}

fn variable(target: &str, key: &str) -> String {
    let target = target.to_uppercase().replace('-', "_");
    format!("CARGO_TARGET_{target}_{key}")
}

fn own_sysroot() -> Result<PathBuf> {
    let sysroot = Command::new("rustc").arg("--print=sysroot").read()?;
    Ok(sysroot.trim().into())
}

/// Our own build of the standard library, unless the toolchain has the targets or rustup adds them.
fn private_sysroot() -> Result<Option<PathBuf>> {
    let rustlib = own_sysroot()?.join("lib/rustlib");
    let has_targets = || [LINUX, BARE].iter().all(|t| rustlib.join(t).exists());
    if has_targets() {
        return Ok(None);
    }
    let version = Command::new("rustc").arg("--version").read()?;
    // An empty entry records that rustup was asked, so that a machine with no way out asks once.
    cache::entry("rustup-targets", (&version, &rustlib), |_| {
        let mut rustup = Command::new("rustup");
        rustup.args(["target", "add", LINUX, BARE]);
        if rustup.stderr(Stdio::null()).status().is_err() || !has_targets() {
            eprintln!("xtask: rustup cannot add the RISC-V targets; building them from source");
        }
        Ok(())
    })?;
    if has_targets() {
        return Ok(None);
    }
    let build = |dir: &Path| build_sysroot(dir, &rustlib, &version);
    cache::entry("sysroot", (&version, LIBRARIES), build).map(Some)
}

fn build_sysroot(dir: &Path, rustlib: &Path, version: &str) -> Result<()> {
    let scratch = dir.join("scratch");
    let library = library_source(&scratch, rustlib, version)?;
    for (target, package, features) in LIBRARIES {
        Command::new("cargo")
            .current_dir(library.join(package))
            .args(["build", "--locked", "--release", "--target", target])
            .args(["--features", features])
            .env("CARGO_TARGET_DIR", scratch.join("target"))
            .env("RUSTC_BOOTSTRAP", "1")
            // Keeps the library's own dependencies apart from the same crates in our build.
            .env("__CARGO_DEFAULT_LIB_METADATA", "private-sysroot")
            .env(
                "RUSTFLAGS",
                "-Zforce-unstable-if-unmarked -Cembed-bitcode=yes",
            )
            .run()?;
        let lib = dir.join("lib/rustlib").join(target).join("lib");
        fs::create_dir_all(&lib)?;
        for file in fs::read_dir(scratch.join("target").join(target).join("release/deps"))? {
            let file = file?;
            let path = file.path();
            if path
                .extension()
                .is_some_and(|e| e == "rlib" || e == "rmeta")
            {
                fs::rename(path, lib.join(file.file_name()))?;
            }
        }
    }
    Ok(fs::remove_dir_all(scratch)?)
}

/// The standard library's source for exactly this compiler.
fn library_source(scratch: &Path, rustlib: &Path, version: &str) -> Result<PathBuf> {
    let own = rustlib.join("src/rust/library");
    if own.exists() {
        return Ok(own);
    }
    ensure!(
        installed("micromamba"),
        "the RISC-V targets are missing. Run `rustup target add {LINUX} {BARE}`; \
         where rustup cannot download, install micromamba, which fetches the library's source"
    );
    let number = version.split(' ').nth(1).context("rustc has no version")?;
    let prefix = scratch.join("source");
    system::conda_forge(&format!("rust-src={number}"), &prefix)?;
    Ok(prefix.join("lib/rustlib/src/rust/library"))
}

/// The workspace's top folder.
pub fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.ancestors().nth(2).unwrap_or(xtask)
}
