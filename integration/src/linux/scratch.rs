//! An ext4 file system on the host, for images that must not be on tmpfs.

use std::process::Command;

use tempfile::TempDir;

use super::on_host;
use crate::temp_dir;

/// A mounted file system, which goes when this is dropped. It needs root.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new(mebibytes: u32) -> Self {
        let dir = temp_dir();
        let make = format!("mke2fs -q -t ext4 -O ^has_journal -b 4096 -m 0 image {mebibytes}M");
        on_host(&format!(
            "cd {}; {make}; mkdir top; mount -t ext4 -o loop image top",
            dir.path().display()
        ));
        Self(dir)
    }

    /// The path of `name` in it.
    pub fn path(&self, name: &str) -> String {
        self.0.path().join("top").join(name).display().to_string()
    }

    /// Makes every write to it wait in the kernel, until [`Scratch::thaw`].
    pub fn freeze(&self) {
        on_host(&format!("fsfreeze --freeze {}", self.path("")));
    }

    pub fn thaw(&self) {
        on_host(&format!("fsfreeze --unfreeze {}", self.path("")));
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // A test that has failed may have left it frozen.
        for [program, option] in [["fsfreeze", "--unfreeze"], ["umount", "--lazy"]] {
            let _ = Command::new(program)
                .args([option, &self.path("")])
                .output();
        }
    }
}
