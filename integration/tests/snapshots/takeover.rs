//! A kernel crashes inside a handler, and the next one takes its events over with no reset.

use integration::{Vm, json, run};

#[test]
fn the_next_kernel_takes_over_by_an_sbi_call() {
    for cpus in ["1", "3"] {
        let console = run(&["--cpus", cpus, "--cmdline", "takeover"])
            .success()
            .stdout;
        assert_eq!(console.matches("Hartbreak built-in guest").count(), 2);
        for text in ["INVALID_STATE", "2 handlers abandoned", "takeover: passed"] {
            assert!(console.contains(text), "no {text} in {console}");
        }
    }
}

#[test]
fn the_host_takes_over_for_it_and_keeps_a_hardware_error_pending() {
    let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "takeover host"]);
    vm.wait_for("takeover: waiting for the host");
    let mut qmp = vm.qmp();
    qmp.call("inject-sse", json!({"event": "global-high-ras"}));
    assert!(
        vm.cli(&["takeover"])
            .success()
            .stdout
            .contains("abandoned: 2")
    );
    vm.wait_for("event global-high-ras");
    vm.wait_for("takeover: passed");
    vm.wait().success();
}
