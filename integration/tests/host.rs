//! The emulated host keeps the promises on which every other test rests.
#![cfg(target_arch = "riscv64")]

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use integration::{not_run, place};

fn has_extension(name: &str) -> bool {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap();
    cpuinfo.split(['_', '\n']).any(|word| word == name)
}

#[test]
fn tests_are_unprivileged_and_can_open_kvm() {
    assert_ne!(fs::metadata("/proc/self").unwrap().uid(), 0);
    let kvm = File::options().read(true).write(true).open("/dev/kvm");
    kvm.unwrap();
}

mod on_every_profile {
    use super::*;

    #[test]
    fn has_the_extensions_of_its_profile() {
        let profile = place::profile();
        if profile == "native" {
            not_run("a real machine has no profile");
        }
        for extension in ["sstc", "sscofpmf"] {
            assert_eq!(has_extension(extension), profile != "plain", "{extension}");
        }
        let has_aia = matches!(&*profile, "server" | "rich");
        assert_eq!(has_extension("ssaia"), has_aia);
        assert_eq!(has_extension("zacas"), profile == "rich");
    }
}

mod on_server {
    mod with_and_without_bridge {
        use integration::{Process, hartbreak, not_run, place};

        #[test]
        fn has_the_bridge_only_when_asked() {
            if place::profile() == "native" {
                not_run("the bridge on a real machine is its owner's choice");
            }
            let status = Process::run(&mut hartbreak(&["bridge", "status"]));
            assert_eq!(status.status.success(), place::bridged(), "{status}");
        }
    }
}

mod outside {
    use integration::{Process, outside};

    #[test]
    fn a_command_sees_our_folder_and_returns_its_streams_and_status() {
        let script = "head -n 1 Cargo.toml; echo oops >/dev/stderr; sleep 999 & exit 3";
        let args = ["host", "--no-build", "--", "sh", "-c", script];
        let outcome = Process::run(&mut outside::xtask(&args)).failure(&["oops"]);
        assert_eq!(outcome.stdout, "[workspace]\n");
        assert_eq!(outcome.status.code(), Some(3));
    }
}
