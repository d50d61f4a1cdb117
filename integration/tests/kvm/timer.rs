//! With Sstc, KVM forgets a `set_timer` deadline if the thread leaves it before the guest runs again.

use integration::Outcome;

use crate::{firmware_guest, hart_thread, thread_status};

/// Kicks a guest that keeps setting its timer. Also returns how often the host preempted its hart.
fn kicked() -> (Outcome, f64) {
    let mut vm = firmware_guest("timer", &[]);
    vm.wait_for("ready");
    for options in [&["--pc-only"][..], &[]] {
        let profile = ["profile", "--duration", "500ms", "--rate", "500"];
        vm.cli(&[&profile, options].concat()).success();
    }
    let mut qmp = vm.qmp();
    for _ in 0..100 {
        qmp.call("query-sse", integration::json!({}));
    }
    let thread = hart_thread(&mut vm, 0);
    vm.send("x");
    vm.wait_for("early");
    let preemptions = thread_status(thread, "nonvoluntary_ctxt_switches");
    vm.send("x");
    (vm.wait().success(), preemptions.parse().unwrap())
}

mod on_server {
    mod on_both_kernels {
        #[test]
        fn no_deadline_is_lost_to_a_kick() {
            let (outcome, preemptions) = crate::timer::kicked();
            println!("{}preemptions {preemptions}", outcome.stdout);
            assert!(outcome.figure("lost") <= preemptions, "{preemptions}");
        }

        mod bridged {
            #[test]
            fn every_deadline_is_kept_exactly() {
                let _load = crate::csr_writes::scheduler_load();
                let (outcome, _) = crate::timer::kicked();
                assert_eq!(outcome.stdout, "ready\nlost 0\nearly 0\n");
            }
        }
    }
}
