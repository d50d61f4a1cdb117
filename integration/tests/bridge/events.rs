//! Further events, and overflows of KVM's own PMU.

use integration::{Vm, files, json, run};

fn listen_for(event: u32, options: &[&str]) -> Vm {
    let (guest, cmdline) = (
        files::guest("bridge"),
        format!("transport=standard work=further event={event}"),
    );
    Vm::start(&[&["--kernel", &guest, "--cmdline", &cmdline], options].concat())
}

/// How many overflow interrupts the host has taken.
fn host_overflows() -> f64 {
    let interrupts = std::fs::read_to_string("/proc/interrupts").unwrap();
    let line = interrupts
        .lines()
        .find(|line| line.ends_with("riscv-pmu"))
        .unwrap();
    line.split_whitespace()
        .skip(1)
        .map_while(|count| count.parse::<f64>().ok())
        .sum()
}

mod on_server {
    mod bridged {
        use super::super::*;

        #[test]
        fn a_reserved_id_is_offered_only_when_asked_for() {
            assert!(
                listen_for(0xffff_0001, &[])
                    .wait()
                    .stdout
                    .contains("InvalidParam")
            );
            let mut vm = listen_for(0xffff_8002, &["--sse-event", "0xffff0001,0xFFFF8002"]);
            vm.wait_for("listening");
            vm.cli(&["inject", "0xffff8002"]).success();
            vm.wait_for("took 0xffff8002");
        }

        #[test]
        fn inject_nmi_raises_the_chosen_event() {
            let mut vm = listen_for(0xffff_0002, &["--nmi-event", "0xffff0002"]);
            vm.wait_for("listening");
            vm.qmp().call("inject-nmi", json!({}));
            vm.wait_for("took 0xffff0002");
        }

        mod on_both_kernels {
            mod counted {
                use crate::events::*;

                #[test]
                fn every_overflow_of_kvms_pmu_becomes_an_event() {
                    let (guest, before) = (files::guest("bridge"), host_overflows());
                    let outcome = run(&[
                        "--kernel",
                        &guest,
                        "--cmdline",
                        "transport=standard pmu=standard work=overflows",
                    ])
                    .success();
                    let (raised, handled) = (host_overflows() - before, outcome.figure("handled"));
                    println!(
                        "KVM raised {raised} overflows, and the guest handled {handled} events"
                    );
                    assert!(raised > 0.0);
                    assert_eq!(handled, raised);
                }
            }
        }
    }
}
