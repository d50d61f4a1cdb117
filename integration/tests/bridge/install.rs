//! `hartbreak bridge install`, `status` and `remove`.

use std::fs;
use std::process::Command;

use integration::{Outcome, Process, Vm, files, hartbreak, json, not_run, place, run};

fn bridge(action: &str) -> Outcome {
    Process::run(&mut hartbreak(&["bridge", action]))
}

fn by_the_standard_id() -> Outcome {
    let cmdline = "transport=standard work=calls calls=8";
    run(&["--kernel", &files::guest("bridge"), "--cmdline", cmdline])
}

fn transports(vm: &mut Vm) -> integration::Value {
    vm.qmp().call("query-sse", json!({}))["transports"].take()
}

fn leave_a_real_host_alone() {
    if place::profile() == "native" {
        not_run("would change this machine's bridge");
    }
}

mod on_server {
    use super::*;

    #[test]
    fn only_root_may_change_it() {
        bridge("install").failure(&["root"]);
        bridge("remove").failure(&["root"]);
    }

    mod bridged {
        use super::*;

        #[test]
        fn any_user_gets_it_and_is_told_so() {
            bridge("status").success();
            by_the_standard_id().success();
            let check = Process::run(&mut hartbreak(&["check"])).success().stdout;
            assert!(
                check
                    .lines()
                    .any(|line| line.starts_with("bridge") && line.contains(" yes ")),
                "{check}"
            );
            let mut vm = Vm::start(&["--paused"]);
            assert_eq!(transports(&mut vm), json!(["alias", "bridge"]));
            assert!(
                vm.cli(&["status"])
                    .success()
                    .stdout
                    .contains("alias, bridge")
            );
        }

        #[test]
        fn hiding_sse_hides_the_standard_id_too() {
            let (guest, cmdline) = (files::guest("bridge"), "work=absent");
            let mut vm = Vm::start(&[
                "--kernel",
                &guest,
                "--cmdline",
                cmdline,
                "--disable-ext",
                "SSE",
            ]);
            vm.wait_for("no SSE so far");
            assert_eq!(transports(&mut vm), json!([]));
        }
    }

    mod as_root {
        use super::*;

        mod alone {
            use super::*;

            #[test]
            fn it_comes_and_goes_but_not_under_a_running_vm() {
                leave_a_real_host_alone();
                let jit = || fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").unwrap();
                let programs = || {
                    let list = Process::run(Command::new("bpftool").args(["-j", "prog", "show"]))
                        .success()
                        .stdout;
                    serde_json::from_str::<Vec<integration::Value>>(&list).unwrap()
                };
                let jit_before = jit();
                assert!(bridge("status").stdout.contains("not installed"));
                assert!(by_the_standard_id().stdout.contains("NotSupported"));
                let mut older = Vm::start(&["--cmdline", "idle"]);
                older.wait_for("idle: ready");

                bridge("install").success();
                assert!(bridge("install").success().stdout.contains("already"));
                assert_eq!(jit(), jit_before);
                assert_eq!(
                    programs()
                        .iter()
                        .map(|program| &program["jited"])
                        .collect::<Vec<_>>(),
                    [true; 4]
                );

                let mut user = Vm::start(&["--cmdline", "idle transport=standard"]);
                user.wait_for("idle: ready");
                bridge("remove").failure(&["VMs are using"]);
                for vm in [&mut older, &mut user] {
                    vm.cli(&["inject", "local-software", "--wait", "--timeout", "100"])
                        .success();
                }
                assert_eq!(transports(&mut older), json!(["alias"]));
                user.cli(&["quit"]).success();
                user.wait().success();

                bridge("remove").success();
                assert!(bridge("remove").success().stdout.contains("not installed"));
                integration::eventually("the programs are gone", || programs().is_empty());
                older
                    .cli(&["inject", "local-software", "--wait", "--timeout", "100"])
                    .success();
            }
        }

        /// Each lack is staged in a mount namespace, where the installer looks for it.
        #[test]
        fn each_lack_of_the_host_is_named_with_its_fix() {
            let hide = |folder| format!("mount -t tmpfs none {folder}");
            let lockdown = hide("/sys/kernel/security")
                + " && echo 'none [integrity]' >/sys/kernel/security/lockdown";
            let cases = [
                (hide("/sys/kernel/btf"), ["BTF", "CONFIG_DEBUG_INFO_BTF"]),
                (hide("/proc/sys/net/core"), ["no BPF", "CONFIG_BPF_SYSCALL"]),
                (
                    hide("/sys/fs/bpf"),
                    ["not a BPF file system", "mount -t bpf"],
                ),
                (lockdown, ["lockdown", "boot without"]),
                (
                    "mount --bind /sys/kernel/btf/9p /sys/kernel/btf/kvm".into(),
                    ["lacks the symbol kvm_", "use Linux"],
                ),
            ];
            for (stage, words) in cases {
                let script = format!(
                    "{} && {stage} && exec hartbreak bridge install",
                    hide("/run")
                );
                Process::run(Command::new("unshare").args(["--mount", "sh", "-c", &script]))
                    .failure(&words);
            }
        }
    }
}
