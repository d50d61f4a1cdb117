//! Unpacks Debian packages into a folder, through an apt configuration of our own.
//!
//! Nothing is installed, no foreign code runs, and the machine's own sources stay as they are.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::process::Run;
use crate::{cache, system};

/// One suite of the archive for one architecture, with fresh package lists.
pub struct Archive(TempDir);

impl Archive {
    pub fn open(suite: &str, architecture: &str) -> Result<Self> {
        system::install(&["debian-archive-keyring"])?;
        let archive = Self(TempDir::with_prefix_in("apt-", cache::root()?)?);
        let dir = archive.0.path();
        for folder in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(dir.join(folder))?;
        }
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        let mirror = system::mirror()?;
        // Backports hold only what differs from their release.
        let suites = [Some(suite), suite.strip_suffix("-backports")];
        let source =
            |suite| format!("deb [signed-by={keyring} target=Packages] {mirror} {suite} main\n");
        let sources: String = suites.into_iter().flatten().map(source).collect();
        fs::write(dir.join("sources.list"), sources)?;
        fs::write(dir.join("status"), "")?;
        // Read after the machine's configuration, whose proxy and credentials still apply.
        let configuration = format!(
            r#"#clear APT::Update;
            #clear APT::Architectures;
            APT::Default-Release "{suite}";
            APT {{ Architecture "{architecture}"; Architectures {{ "{architecture}"; }};
                   Install-Recommends "false"; Sandbox::User "root"; Update::Error-Mode "any"; }};
            Acquire::Retries "3";
            Dir::Etc {{ SourceList "{0}/sources.list"; SourceParts "{0}/empty";
                        Preferences "{0}/status"; PreferencesParts "{0}/empty"; }};
            Dir::State "{0}" {{ Lists "{0}/lists"; Status "{0}/status"; }};
            Dir::Cache "{0}" {{ Archives "{0}/archives"; PkgCache "{0}/cache.bin"; }};
            "#,
            dir.display()
        );
        fs::write(dir.join("apt.conf"), configuration)?;
        archive.apt("apt-get").args(["-qq", "update"]).run()?;
        Ok(archive)
    }

    fn apt(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.arg("-c").arg(self.0.path().join("apt.conf"));
        apt.current_dir(self.downloads()).env("LC_ALL", "C");
        apt
    }

    fn downloads(&self) -> PathBuf {
        self.0.path().join("archives")
    }

    /// Unpacks `packages` and all that they depend on.
    pub fn unpack_with_dependencies(&self, packages: &[&str], into: &Path) -> Result<()> {
        let download = ["-qq", "install", "--download-only"];
        self.apt("apt-get").args(download).args(packages).run()?;
        self.unpack_downloads(into)
    }

    /// Unpacks `packages` alone.
    pub fn unpack(&self, packages: &[&str], into: &Path) -> Result<()> {
        let download = ["-qq", "download"];
        self.apt("apt-get").args(download).args(packages).run()?;
        self.unpack_downloads(into)
    }

    /// Unpacks the one file `path` of `package`, and reads the package no further.
    pub fn unpack_file(&self, package: &str, path: &str, to: &Path) -> Result<()> {
        self.apt("apt-get")
            .args(["-qq", "download", package])
            .run()?;
        // dpkg-deb complains when tar has stopped reading, and tar when the file has not come.
        let script = "dpkg-deb --fsys-tarfile ./*.deb 2>/dev/null | tar -xO --occurrence \"$0\"";
        let mut shell = Command::new("sh");
        shell.args(["-c", script, path]).stdout(File::create(to)?);
        shell.current_dir(self.downloads()).read().map(drop)
    }

    /// The names of all that `package` depends on, directly or not.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let depends = ["depends", "--recurse", "--important", package];
        let tree = self.apt("apt-cache").args(depends).read()?;
        let names = tree.lines().filter(|line| !line.starts_with([' ', '<']));
        Ok(names.map(str::to_owned).collect())
    }

    fn unpack_downloads(&self, into: &Path) -> Result<()> {
        let mut packages = Vec::new();
        for file in fs::read_dir(self.downloads())? {
            packages.push(file?.path());
        }
        packages.retain(|path| path.extension().is_some_and(|e| e == "deb"));
        eprintln!("xtask: unpacking {} packages", packages.len());
        for package in packages {
            let mut dpkg = Command::new("dpkg-deb");
            dpkg.arg("--extract").arg(&package).arg(into).run()?;
            fs::remove_file(package)?;
        }
        Ok(())
    }
}
