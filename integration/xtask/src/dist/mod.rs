//! `cargo xtask dist`: the static binary, and two packages of one tree around it.

mod notices;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::process::Run;
use crate::stage::{self, Hartbreak};
use crate::toolchain::workspace;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// What users get.
pub struct Packages {
    pub binary: PathBuf,
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn run() -> Result<ExitCode> {
    let packages = Packages::build()?;
    for file in [packages.binary, packages.deb, packages.tarball] {
        println!("{}", file.display());
    }
    Ok(ExitCode::SUCCESS)
}

impl Packages {
    /// Leaves them in `target/dist`, with the built-in guest's ELF file for debuggers.
    pub fn build() -> Result<Self> {
        let hartbreak = Hartbreak::build("dist")?;
        let dist = workspace().join("target/dist");
        fs::create_dir_all(&dist)?;
        let name = format!("hartbreak-{VERSION}-riscv64");
        let packages = Self {
            binary: dist.join("hartbreak"),
            deb: dist.join(format!("hartbreak_{VERSION}_riscv64.deb")),
            tarball: dist.join(format!("{name}.tar.gz")),
        };
        fs::copy(&hartbreak.binary, &packages.binary)?;
        fs::copy(&hartbreak.guest, dist.join("guest.elf"))?;

        let scratch = stage::scratch("package")?;
        let (top, prefix) = (scratch.path(), scratch.path().join("usr"));
        fill(&prefix, &hartbreak)?;
        describe(top)?;
        // Whatever the umask was.
        let mut chmod = Command::new("chmod");
        chmod.args(["-R", "u=rwX,go=rX,a-s"]).arg(top).run()?;

        let mut tar = Command::new("tar");
        tar.args([
            "--create",
            "--gzip",
            "--sort=name",
            "--owner=0",
            "--group=0",
        ]);
        tar.arg(format!("--transform=s,^usr,{name},"));
        tar.arg("--file").arg(&packages.tarball);
        tar.arg("usr").current_dir(top).run()?;
        let mut dpkg = Command::new("dpkg-deb");
        dpkg.args(["--root-owner-group", "-Zgzip", "--build"]);
        dpkg.arg(top).arg(&packages.deb).read()?;
        Ok(packages)
    }
}

/// Lays out what goes under `/usr` or `/usr/local`.
fn fill(prefix: &Path, hartbreak: &Hartbreak) -> Result<()> {
    let (share, doc) = (prefix.join("share"), prefix.join("share/doc/hartbreak"));
    fs::create_dir_all(&doc)?;
    fs::create_dir(prefix.join("bin"))?;
    fs::create_dir(share.join("hartbreak"))?;
    fs::copy(&hartbreak.binary, prefix.join("bin/hartbreak"))?;
    fs::copy(&hartbreak.guest, share.join("hartbreak/guest.elf"))?;
    let copy = |sources: &[&str], into: &Path| {
        let mut copy = Command::new("cp");
        copy.arg("-R").args(sources).arg(into);
        copy.current_dir(workspace()).run()
    };
    copy(&["packaging/root/."], prefix)?;
    copy(&["README.md", "CHANGELOG.md", "LICENSE", "docs"], &doc)?;
    fs::write(doc.join("copyright"), notices::gather()?)?;

    // With the examples, cargo picks the features of `cargo test`, and shares its build of the VMM.
    let built = stage::build(&["build", "--bin=manuals", "--examples"])?;
    let manuals = built.iter().find(|built| built.name == "manuals");
    let manuals = manuals.context("cargo built no manuals")?;
    Command::new(&manuals.path).arg(&share).run()?;
    let mut gzip = Command::new("gzip");
    gzip.args(["-9", "--no-name", "--recursive"]);
    gzip.arg(share.join("man")).run()
}

/// Adds the folder from which dpkg learns about the tree at `top`.
fn describe(top: &Path) -> Result<()> {
    let (source, debian) = (workspace().join("packaging/debian"), top.join("DEBIAN"));
    let mut du = Command::new("du");
    let size = du.args(["-sk", "--apparent-size"]).arg(top).read()?;
    let size = size.split('\t').next().unwrap_or_default();
    let control = fs::read_to_string(source.join("control"))?;
    fs::create_dir(&debian)?;
    fs::write(
        debian.join("control"),
        format!("{control}Version: {VERSION}\nInstalled-Size: {size}\n"),
    )?;
    for script in ["postinst", "prerm"] {
        fs::copy(source.join(format!("{script}.sh")), debian.join(script))?;
    }
    Ok(())
}
