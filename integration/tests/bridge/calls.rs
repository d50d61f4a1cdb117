//! No call is lost or answered twice, however busy the host, and no other VMM's guest notices.

use std::process::Command;
use std::thread;
use std::time::Duration;

use integration::{Process, Vm, files};

/// Wakes a real-time thread at ever-changing intervals, for the rest of the test. On a preemptible
/// kernel it takes the CPU from the vCPUs wherever it can.
fn harass() {
    let thread = thread::spawn(|| {
        for round in 0_u64.. {
            thread::sleep(Duration::from_nanos(20_000 + round * 7919 % 60_000));
        }
    });
    let urgent = libc::sched_param { sched_priority: 50 };
    let thread = std::os::unix::thread::JoinHandleExt::into_pthread_t(thread);
    assert_eq!(
        // SAFETY: the thread never ends, and the parameters are live.
        unsafe { libc::pthread_setschedparam(thread, libc::SCHED_FIFO, &raw const urgent) },
        0
    );
}

/// Four vCPUs, and QEMU's one, share the counted host's single CPU.
fn calls_beside_qemu(calls: u32) {
    let guest = files::guest("bridge");
    let mut qemu = Command::new("qemu-system-riscv64");
    qemu.args("-M virt -accel kvm -m 64M -nodefaults -display none -serial stdio".split(' '));
    // QEMU ends a guest that probes for an alias.
    let cmdline = "work=absent transport=standard pmu=standard";
    let mut qemu = Process::spawn(qemu.args(["-kernel", &guest, "-append", cmdline]));
    qemu.wait_for("no SSE so far");

    harass();
    let cmdline = format!("transport=standard work=calls calls={}", calls / 4);
    let mut vm = Vm::start(&["--kernel", &guest, "--cpus", "4", "--cmdline", &cmdline]);
    assert_eq!(vm.wait().success().figure("calls"), f64::from(calls));
    qemu.wait_for("still no SSE");
    assert!(qemu.is_running(), "its guest powers off at a wrong result");
}

mod on_server {
    mod on_both_kernels {
        mod counted {
            mod bridged {
                mod as_root {
                    #[test]
                    fn twenty_thousand_under_a_real_time_task() {
                        crate::calls::calls_beside_qemu(20_000);
                    }

                    mod long {
                        #[test]
                        fn a_million_under_a_real_time_task() {
                            crate::calls::calls_beside_qemu(1_000_000);
                        }
                    }
                }
            }
        }
    }
}
