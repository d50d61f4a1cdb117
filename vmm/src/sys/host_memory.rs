//! How much more memory this process can have before the OOM killer steps in.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// The kernel's accounts. Any that the host lacks is taken to set no limit.
pub struct HostMemory {
    meminfo: Option<File>,
    /// `memory.max`, `memory.current` and `memory.stat` of our cgroup (v2) and of those above it.
    cgroups: Vec<[File; 3]>,
}

impl HostMemory {
    /// The first call must come before the sandbox.
    pub fn get() -> &'static Self {
        static ACCOUNTS: LazyLock<HostMemory> = LazyLock::new(HostMemory::open);
        &ACCOUNTS
    }

    fn open() -> Self {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let ours = memberships
            .lines()
            .find_map(|line| line.strip_prefix("0::/"));
        let open = |group: &Path| {
            let file = |name| File::open(Path::new(CGROUP_ROOT).join(group).join(name)).ok();
            Some([
                file("memory.max")?,
                file("memory.current")?,
                file("memory.stat")?,
            ])
        };
        let groups = ours
            .into_iter()
            .flat_map(|ours| Path::new(ours).ancestors());
        Self {
            meminfo: File::open("/proc/meminfo").ok(),
            cgroups: groups.filter_map(open).collect(),
        }
    }

    /// In bytes. Page cache that can be reclaimed counts, and swap does not.
    pub fn available(&self) -> u64 {
        let host = (self.meminfo.as_ref()).and_then(|file| number(&read(file), "MemAvailable:"));
        let in_cgroup = |[max, current, stat]: &[File; 3]| {
            let (max, stat) = (number(&read(max), "")?, read(stat));
            let cache = number(&stat, "inactive_file ")? + number(&stat, "active_file ")?;
            Some(max.saturating_sub(number(&read(current), "")?.saturating_sub(cache)))
        };
        let limits = self.cgroups.iter().filter_map(in_cgroup);
        limits
            .chain(host.map(|kib| kib << 10))
            .min()
            .unwrap_or(u64::MAX)
    }
}

fn read(file: &File) -> String {
    let mut bytes = [0; 4096];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length]).into()
}

/// The number after `name` at the start of a line.
fn number(text: &str, name: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
    rest.split_whitespace().next()?.parse().ok()
}
