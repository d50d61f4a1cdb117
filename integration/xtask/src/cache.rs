//! The machine-wide cache of everything that takes long to set up.
//!
//! An entry is a folder named after its recipe, so a changed recipe never meets a stale entry, and
//! any number of checkouts can share the cache at once.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result};

/// `$XDG_CACHE_HOME/hartbreak`.
pub fn root() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").filter(|dir| !dir.is_empty());
    let base = base
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let root = base
        .context("set HOME or XDG_CACHE_HOME")?
        .join("hartbreak");
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    Ok(root)
}

/// Takes the machine-wide lock `name`, until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(root()?.join(format!("{name}.lock")))?;
    if file.try_lock().is_err() {
        eprintln!("xtask: waiting for another process to finish with {name}");
        file.lock()?;
    }
    Ok(file)
}

/// The entry for `recipe`. If there is none, `build` fills a folder that then becomes the entry.
pub fn entry(
    name: &str,
    recipe: impl Hash,
    build: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    recipe.hash(&mut hasher);
    let key = format!("{name}-{:016x}", hasher.finish());
    let done = root()?.join(&key);
    if done.exists() {
        return Ok(done);
    }
    let _lock = lock(&key)?;
    if done.exists() {
        return Ok(done);
    }
    eprintln!("xtask: setting up {name}, once, in {}", done.display());
    let start = Instant::now();
    let partial = root()?.join(format!("{key}.partial"));
    if partial.exists() {
        fs::remove_dir_all(&partial)?;
    }
    fs::create_dir(&partial)?;
    build(&partial).with_context(|| format!("cannot set up {name}"))?;
    fs::rename(&partial, &done)?;
    eprintln!("xtask: {name} took {} s", start.elapsed().as_secs());
    Ok(done)
}
