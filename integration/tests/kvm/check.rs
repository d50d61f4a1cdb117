//! What is said of a host that lacks something.

use integration::{Process, hartbreak};

fn finding(name: &str) -> String {
    let report = Process::run(&mut hartbreak(&["check"])).success().stdout;
    let line = report.lines().find(|line| line.starts_with(name));
    line.unwrap_or_else(|| panic!("no {name} in {report}"))
        .into()
}

mod on_plic {
    use super::finding;

    #[test]
    fn counters_that_can_interrupt_only_the_host_are_not_denied() {
        let line = finding("Sscofpmf");
        assert!(line.contains(" yes "), "{line}");
        assert!(line.contains("AIA") && !line.contains("timer"), "{line}");
    }
}

mod on_plain {
    use integration::files;

    use crate::traced;

    #[test]
    fn no_bridge_means_no_legacy_console() {
        assert!(super::finding("bridge").contains("legacy SBI console"));
    }

    /// Linux 6.8 brought a register that is first written among a VM's last few.
    #[test]
    fn a_kernel_before_6_8_is_named_as_the_cause() {
        let args = ["--kernel", &files::guest("tiny"), "--cpus", "2"];
        let (_, calls) = traced(&["-e", "trace=ioctl"], &args);
        let writes = (1..).zip(calls.lines());
        let mut writes = writes.filter(|(_, call)| call.contains(crate::KVM_SET_ONE_REG));
        assert!(writes.any(|(number, _)| {
            let fault = format!("inject=ioctl:error=ENOENT:when={number}");
            let (outcome, _) = traced(&["-e", "trace=ioctl", "-e", &fault], &args);
            outcome.stderr.contains("Linux 6.8") && outcome.stderr.contains("--cpus 1")
        }));
    }
}
