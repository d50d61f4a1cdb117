//! Per-CPU operations under migration and storms. The guest checks itself; see its `stress` workload.

use integration::{Outcome, Vm, json};

use crate::{boot, boot_on_firmware, number_before};

/// Few switches fall inside an operation, so a fast machine needs more of them for some repairs.
const TEN_MILLION: &str = "stress storm hotplug ops=10000000 repairs=5";

/// A pass means something only if all that should disturb the operations really happened.
#[track_caller]
fn assert_survived(outcome: Outcome, operations: f64) {
    let outcome = outcome.success();
    let count = |what| number_before(what, &outcome.stdout);
    assert!(outcome.stdout.contains("stress: passed"), "{outcome}");
    assert!(count(" operations") >= operations, "{outcome}");
    for disturbance in [" events", " migrations", " repairs", " hotplugs"] {
        assert!(count(disturbance) > 0.0, "no{disturbance}\n{outcome}");
    }
}

/// Only when it counts instructions does the emulator interrupt in the middle of straight-line code.
mod counted {
    use super::*;

    mod on_server {
        use super::*;

        #[test]
        fn ten_million_operations_stay_exact() {
            assert_survived(boot(2, TEN_MILLION), 1e7);
        }
    }

    mod on_rich {
        use super::*;

        #[test]
        fn so_do_zabha_and_zacas() {
            assert_survived(boot(2, "stress storm hotplug ops=1000000 repairs=5"), 1e6);
        }
    }
}

#[test]
fn a_storm_from_the_host_corrupts_nothing() {
    let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "stress"]);
    let mut qmp = vm.qmp();
    vm.wait_for("stress: ready");
    let events = ["local-software", "local-high-ras", "pmu-overflow"];
    for (turn, event) in events.iter().cycle().take(300).enumerate() {
        let arguments = json!({"event": event, "hart": turn % 2, "wait": true, "timeout": 120});
        qmp.call("inject-sse", arguments);
    }
    // Each report follows an audit of the counters.
    while number_before(" events", &vm.wait_for(" operations")) < 300.0 {}
    qmp.call("quit", json!({}));
    assert_eq!(number_before(" events", &vm.wait().success().stdout), 300.0);
}

mod outside {
    use super::*;

    /// Harts run in parallel here, which they do not while instructions are counted.
    #[test]
    fn ten_million_operations_stay_exact_on_opensbi() {
        assert_survived(boot_on_firmware("--cpus 3", TEN_MILLION), 1e7);
    }
}

mod long {
    use super::*;

    #[test]
    fn ten_million_operations_stay_exact_on_parallel_harts() {
        assert_survived(boot(4, TEN_MILLION), 1e7);
    }
}
