//! A disk, and how `--disk` names it.

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

/// The value of `--disk`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiskConfig {
    /// The image or device.
    pub path: PathBuf,
    /// Whether the guest may not write to it.
    pub read_only: bool,
    /// The user vouches that it is as the snapshot left it, should a restore be unable to tell.
    pub unchanged: bool,
}

impl FromStr for DiskConfig {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let (mut path, mut read_only, mut unchanged) = (text, None, false);
        // A path may hold commas too, so only known words count, and each kind only once.
        while let Some((rest, word)) = path.rsplit_once(',') {
            match word.trim().to_ascii_lowercase().as_str() {
                "ro" | "readonly" | "readonly=on" if read_only.is_none() => read_only = Some(true),
                "rw" if read_only.is_none() => read_only = Some(false),
                "unchanged" | "unchanged=on" if !unchanged => unchanged = true,
                _ => break,
            }
            path = rest;
        }
        Ok(Self {
            path: path.into(),
            read_only: read_only.unwrap_or(false),
            unchanged,
        })
    }
}
