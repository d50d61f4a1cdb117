//! Packages that the machine itself must have.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, ensure};

use crate::cache;
use crate::process::{Run, installed};

/// Whether we run as root.
pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// Installs those of Debian's `packages` that are missing.
pub fn install(packages: &[&str]) -> Result<()> {
    if present(packages) {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(
        installed("apt-get"),
        "this needs Debian's packages ({list}): run it on Debian 12 or later, or in a container of it"
    );
    let _lock = cache::lock("apt")?;
    if present(packages) {
        return Ok(());
    }
    eprintln!("xtask: installing {list}");
    update()
        .and_then(|()| {
            let install = ["install", "--yes", "--no-install-recommends"];
            apt_get().args(install).args(packages).run()
        })
        .with_context(|| format!("as root, run: apt-get install {list}"))
}

/// Unpacks one of conda-forge's packages, without its dependencies, in the new folder `prefix`.
pub fn conda_forge(package: &str, prefix: &Path) -> Result<()> {
    Command::new("micromamba")
        .args(["create", "--quiet", "--yes", "--no-deps"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix)
        .arg(package)
        .run()
}

/// The Debian mirror that apt is configured with.
pub fn mirror() -> Result<String> {
    let find = || {
        let mut apt = Command::new("apt-get");
        apt.args(["indextargets", "--format", "$(REPO_URI)"]);
        let mirrors = apt.args(["Origin: Debian", "Label: Debian"]).read()?;
        anyhow::Ok(mirrors.lines().next().map(str::to_owned))
    };
    if let Some(mirror) = find()? {
        return Ok(mirror);
    }
    let _lock = cache::lock("apt")?;
    update()?;
    find()?.context("apt knows no Debian mirror: run this on Debian, or in a container of it")
}

/// Fetches apt's lists, once in a run. The caller holds the lock.
fn update() -> Result<()> {
    static DONE: AtomicBool = AtomicBool::new(false);
    if !DONE.load(Relaxed) {
        apt_get().arg("update").run()?;
        DONE.store(true, Relaxed);
    }
    Ok(())
}

fn present(packages: &[&str]) -> bool {
    let query = Command::new("dpkg-query")
        .args(["--show", "--showformat=${db:Status-Status}\n"])
        .args(packages)
        .stderr(Stdio::null())
        .output();
    query.is_ok_and(|query| {
        let states = String::from_utf8_lossy(&query.stdout);
        query.status.success() && states.lines().all(|state| state == "installed")
    })
}

fn apt_get() -> Command {
    let mut command = Command::new(if is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]);
    command.args(["-o", "DPkg::Lock::Timeout=300"]);
    command
}
