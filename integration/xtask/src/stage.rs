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
    pub path: PathBuf,
}

/// Runs `cargo ARGS` in the workspace, and returns the executables that it made.
pub fn build(args: &[&str]) -> Result<Vec<Artifact>> {
    let mut cargo = toolchain::cargo()?;
    cargo.current_dir(workspace()).args(args);
    let messages = cargo
        .arg("--message-format=json-render-diagnostics")
        .read()?;
    let artifact = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(Artifact {
            name: message["target"]["name"].as_str()?.into(),
            path: message["executable"].as_str()?.into(),
        })
    };
    Ok(messages.lines().filter_map(artifact).collect())
}

/// Builds the `hartbreak` binary with a cargo profile.
pub fn hartbreak(profile: &str) -> Result<PathBuf> {
    let built = build(&[
        "build",
        "--package=hartbreak",
        "--target",
        LINUX,
        "--profile",
        profile,
    ])?;
    let binary = built.into_iter().find(|built| built.name == "hartbreak");
    Ok(binary.context("cargo built no hartbreak")?.path)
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

    /// A stage with `hartbreak` on it, built with a cargo profile.
    pub fn with_hartbreak(profile: &str) -> Result<Self> {
        let stage = Self::empty()?;
        stage.add("bin/hartbreak", &hartbreak(profile)?)?;
        Ok(stage)
    }

    /// Adds the built-in guest's ELF file and the small guests, under `guests`.
    pub fn add_guests(&self) -> Result<()> {
        for package in toolchain::bare_packages() {
            for guest in build(&["build", "--release", "--target", BARE, "--package", package])? {
                self.add(&format!("guests/{}", guest.name), &guest.path)?;
            }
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
