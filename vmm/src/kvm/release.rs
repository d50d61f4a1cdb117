//! The host's Linux version, for the faults of KVM that no quick probe can show.

use std::sync::LazyLock;

/// Whether the host runs this version or a later one. The first call must come before the sandbox.
pub fn is_at_least(major: u32, minor: u32) -> bool {
    static VERSION: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let host = rustix::system::uname();
        let release = host.release().to_string_lossy();
        let numbers = release.split(|c: char| !c.is_ascii_digit());
        numbers.take(2).flat_map(str::parse).collect()
    });
    VERSION[..] >= [major, minor][..]
}
