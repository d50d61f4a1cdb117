//! The licence notices of all that is linked into the binary, its guest included.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write as _;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::Run;
use crate::toolchain::{BARE, LIBC_PACKAGE, LINUX, workspace};

/// One library: a line that names it and its licence, and the files that hold the terms.
type Work = (String, Vec<PathBuf>);

/// A list of the works, and then each distinct text once.
pub fn gather() -> Result<String> {
    let mut notices = fs::read_to_string(workspace().join("packaging/notice.txt"))? + "\n";
    let mut texts: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (work, files) in runtime()?.into_iter().chain(crates()?) {
        writeln!(notices, "{work}")?;
        for file in files {
            let text = fs::read_to_string(&file);
            let text = text.with_context(|| format!("cannot read {}", file.display()))?;
            texts.entry(text).or_default().push(work.clone());
        }
    }
    for (text, works) in texts {
        let (rule, works) = ("=".repeat(79), works.join("\n"));
        write!(notices, "\n{rule}\n{works}\n{rule}\n{text}")?;
    }
    Ok(notices)
}

/// What the toolchain links in.
fn runtime() -> Result<[Work; 3]> {
    let mut dpkg = Command::new("dpkg-query");
    dpkg.args(["--show", "--showformat=${source:Package} ${source:Version}"]);
    let libc = dpkg.arg(LIBC_PACKAGE).read()?;
    let rust = Command::new("rustc").arg("--version").read()?;
    let files = [
        format!("/usr/share/doc/{LIBC_PACKAGE}/copyright").into(),
        "/usr/share/common-licenses/LGPL-2.1".into(),
    ];
    Ok([
        (
            format!("the standard library of {}: MIT OR Apache-2.0", rust.trim()),
            vec![workspace().join("LICENSE")],
        ),
        (
            format!("the GNU C Library, from {libc}: LGPL-2.1-or-later"),
            files.into(),
        ),
        (
            "libgcc: GPL-3.0-or-later WITH GCC-exception-3.1".into(),
            Vec::new(),
        ),
    ])
}

fn cargo(args: &str) -> Result<String> {
    let mut cargo = Command::new("cargo");
    cargo.args(args.split(' ')).current_dir(workspace()).read()
}

/// Other people's crates, less those that only run at build time.
fn crates() -> Result<Vec<Work>> {
    let mut linked = BTreeSet::new();
    for (package, target) in [("hartbreak", LINUX), ("guest-kernel", BARE)] {
        let tree = cargo(&format!(
            "tree --package={package} --target={target} --edges=normal,no-proc-macro --prefix=none"
        ))?;
        linked.extend(tree.lines().map(str::to_owned));
    }
    let metadata: Value = serde_json::from_str(&cargo(&format!(
        "metadata --format-version=1 --filter-platform={LINUX} --filter-platform={BARE}"
    ))?)?;
    let mut works = Vec::new();
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        // The tree gives our own crates with their paths, so they do not match.
        if linked.contains(&name) {
            let files = licence_files(&Path::new(field("manifest_path")).with_file_name(""))?;
            works.push((format!("{name}: {}", field("license")), files));
        }
    }
    Ok(works)
}

fn licence_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_uppercase();
        let starts = |start| name.starts_with(start);
        if ["LICEN", "COPY", "NOTICE"].into_iter().any(starts) && entry.path().is_file() {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}
