//! Builds programs and gathers them in a folder, which a host copies into its memory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tempfile::TempDir;

use crate::process::Run;
use crate::toolchain::{self, BARE, LINUX, workspace};

/// A temporary folder under `target/`.
pub fn scratch(prefix: &str) -> Result<TempDir> {
    let parent = workspace().join("target/xtask");
    fs::create_dir_all(&parent)?;
    Ok(TempDir::with_prefix_in(format!("{prefix}-"), parent)?)
}

/// An executable that cargo built.
pub struct Artifact {
    /// Its target's name.
    pub name: String,
    /// Its target's kind, such as `bin`, `test` or `bench`.
    pub kind: String,
    pub path: PathBuf,
}

/// Runs `cargo ARGS` in the workspace, and returns its messages.
fn cargo(args: &[&str]) -> Result<Vec<Value>> {
    let mut cargo = toolchain::cargo()?;
    let (command, rest) = args.split_at(1);
    let format = "--message-format=json-render-diagnostics";
    cargo.current_dir(workspace()).args(command).arg(format);
    let messages = cargo.args(rest).read()?;
    let messages: Result<_, _> = messages.lines().map(serde_json::from_str).collect();
    Ok(messages?)
}

fn artifact(message: &Value) -> Option<Artifact> {
    Some(Artifact {
        name: message["target"]["name"].as_str()?.into(),
        kind: message["target"]["kind"][0].as_str()?.into(),
        path: message["executable"].as_str()?.into(),
    })
}

/// Runs `cargo ARGS` in the workspace, and returns the executables that it made.
pub fn build(args: &[&str]) -> Result<Vec<Artifact>> {
    Ok(cargo(args)?.iter().filter_map(artifact).collect())
}

fn is_vmms(message: &Value) -> bool {
    message["manifest_path"].as_str().map(Path::new) == Some(&workspace().join("vmm/Cargo.toml"))
}

/// The product.
pub struct Hartbreak {
    pub binary: PathBuf,
    /// The ELF file of the guest inside it.
    pub guest: PathBuf,
    /// The program that built that guest.
    pub build_script: PathBuf,
}

impl Hartbreak {
    /// Builds it with a cargo profile.
    pub fn build(profile: &str) -> Result<Self> {
        let messages = cargo(&[
            "build",
            "--package=hartbreak",
            "--target",
            LINUX,
            "--profile",
            profile,
        ])?;
        let mut artifacts = messages.iter().filter_map(artifact);
        let binary = artifacts.find(|built| built.name == "hartbreak");
        let settings = messages.iter().filter_map(|m| m["env"].as_array());
        let guest = settings.flatten().find(|pair| pair[0] == "HARTBREAK_GUEST");
        let guest = guest.and_then(|pair| pair[1].as_str());
        let ours = |m: &&Value| m["target"]["name"] == "build-script-main" && is_vmms(m);
        let build_script = messages.iter().find(ours);
        let build_script = build_script.and_then(|m| m["filenames"][0].as_str());
        Ok(Self {
            build_script: build_script.context("cargo built no build script")?.into(),
            binary: binary.context("cargo built no hartbreak")?.path,
            guest: guest.context("cargo built no guest")?.into(),
        })
    }
}

/// The folder that jobs know as `$HARTBREAK_FILES`. Its `bin` is on their path.
pub struct Stage(TempDir);

impl Stage {
    pub fn empty() -> Result<Self> {
        let stage = Self(scratch("stage")?);
        fs::set_permissions(
            stage.path(),
            std::os::unix::fs::PermissionsExt::from_mode(0o755),
        )?;
        Ok(stage)
    }

    /// A stage with `bin/hartbreak` and `guests/built-in` on it, built with a cargo profile.
    pub fn with_hartbreak(profile: &str) -> Result<Self> {
        let stage = Self::empty()?;
        let hartbreak = Hartbreak::build(profile)?;
        stage.add("bin/hartbreak", &hartbreak.binary)?;
        stage.add("guests/built-in", &hartbreak.guest)?;
        stage.add("tests/build-script", &hartbreak.build_script)?;
        Ok(stage)
    }

    /// Adds the small guests, under `guests`.
    pub fn add_guests(&self) -> Result<()> {
        let package = ["--package=test-guests", "--features=bare-metal"];
        for guest in build(&[&["build", "--release", "--target", BARE], &package[..]].concat())? {
            self.add(&format!("guests/{}", guest.name), &guest.path)?;
        }
        Ok(())
    }

    /// Copies `file` to `name`.
    pub fn add(&self, name: &str, file: &Path) -> Result<()> {
        let to = self.path().join(name);
        fs::create_dir_all(to.parent().unwrap_or(self.path()))?;
        fs::copy(file, to).with_context(|| format!("cannot read {}", file.display()))?;
        Ok(())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}
