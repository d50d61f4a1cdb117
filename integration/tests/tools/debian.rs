//! Shared with the benchmarks.

use integration::Vm;
use integration::linux::{DISK, Guest, Shell};

/// Boots Debian's kernel, and has it save its `/proc/kallsyms`, whose path comes back.
pub fn with_kallsyms(cpus: &str) -> (Guest, Vm, String) {
    let guest = Guest::new(DISK, "");
    let (disk, path) = (guest.blank_disk("disk", 16), guest.path("kallsyms"));
    let mut vm = guest.start("", &["--cpus", cpus, "--disk", &disk]);
    vm.ready();
    vm.sh("dd if=/proc/kallsyms of=/dev/vda bs=1M iflag=fullblock conv=fsync");
    let saved = std::fs::read_to_string(&disk).unwrap();
    std::fs::write(&path, saved.trim_end_matches('\0')).unwrap();
    (guest, vm, path)
}
