//! seccomp and Landlock. Every other test of the suite runs inside them too.

use std::fs;
use std::ptr::null_mut;

use integration::{Vm, json};

/// The `Seccomp` line of each of the VM's threads, by name.
fn seccomp_modes(vm: &Vm) -> Vec<(String, String)> {
    let mode = |thread: std::io::Result<fs::DirEntry>| {
        // One that has been joined can linger in the list for a moment.
        let status = fs::read_to_string(thread.unwrap().path().join("status")).ok()?;
        let field = |name| {
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .unwrap()
                .trim()
                .to_owned()
        };
        Some((field("Name:"), field("Seccomp:")))
    };
    fs::read_dir(format!("/proc/{}/task", vm.id()))
        .unwrap()
        .filter_map(mode)
        .collect()
}

/// Does what an exploit would: turns the next system call of a hart's thread into `call`.
fn hijack(vm: &mut Vm, call: libc::c_long, arguments: [u64; 3]) {
    let tid = vm.qmp().call("query-cpus-fast", json!({}))[0]["thread-id"]
        .as_i64()
        .unwrap();
    hijack_thread(tid.try_into().unwrap(), call, arguments);
}

fn hijack_thread(tid: libc::pid_t, call: libc::c_long, arguments: [u64; 3]) {
    let mut registers = [0_u64; 32];
    let mut set = libc::iovec {
        iov_base: registers.as_mut_ptr().cast(),
        iov_len: size_of_val(&registers),
    };
    // SAFETY: the thread is our child's, and the one buffer is `registers`.
    unsafe {
        let trace = |request, address: usize, data: *mut libc::iovec| {
            assert_eq!(libc::ptrace(request, tid, address, data), 0)
        };
        let step = |request| {
            trace(request, 0, null_mut());
            assert_eq!(libc::waitpid(tid, null_mut(), libc::__WALL), tid);
        };
        trace(libc::PTRACE_SEIZE, 0, null_mut());
        // The thread sleeps in a call. Stopping it ends that call, and it makes another.
        step(libc::PTRACE_INTERRUPT);
        step(libc::PTRACE_SYSCALL);
        trace(libc::PTRACE_GETREGSET, 1, &raw mut set);
        let registers = &mut *set.iov_base.cast::<[u64; 32]>();
        registers[10..13].copy_from_slice(&arguments);
        registers[17] = call.cast_unsigned();
        trace(libc::PTRACE_SETREGSET, 1, &raw mut set);
        trace(libc::PTRACE_DETACH, 0, null_mut());
    }
}

fn idle(options: &[&str]) -> Vm {
    let mut vm = Vm::start(&[&["--cpus", "2", "--cmdline", "idle"], options].concat());
    vm.wait_for("idle: ready");
    vm
}

mod on_server {
    use super::*;

    #[test]
    fn every_thread_is_confined_before_the_first_instruction_and_after_a_reboot() {
        let mut vm = Vm::start(&["--cpus", "2", "--cmdline", "idle", "--paused"]);
        let mut qmp = vm.qmp();
        let assert_confined = |vm: &Vm, threads| {
            let modes = seccomp_modes(vm);
            assert!(
                modes.len() >= threads && modes.iter().all(|(_, mode)| mode == "2"),
                "{modes:?}"
            );
        };
        assert_confined(&vm, 3);
        qmp.call("cont", json!({}));
        vm.wait_for("idle: ready");
        qmp.call("system_reset", json!({}));
        vm.wait_for("idle: ready");
        assert_confined(&vm, 4);
        assert_eq!(vm.stderr(), "", "Landlock is there too");
    }

    #[test]
    fn no_sandbox_confines_nothing() {
        assert!(
            seccomp_modes(&idle(&["--no-sandbox"]))
                .iter()
                .all(|(_, mode)| mode == "0")
        );
    }

    #[test]
    fn a_forbidden_call_ends_the_vmm_and_is_named() {
        let attempts = [
            (libc::SYS_socket, [0, 1, 0]),
            (libc::SYS_execve, [0; 3]),
            (libc::SYS_ioctl, [0, libc::TIOCSTI, 0]),
            (
                libc::SYS_mprotect,
                [0, 4096, libc::PROT_EXEC.unsigned_abs().into()],
            ),
        ];
        for (call, arguments) in attempts {
            let mut vm = idle(&[]);
            hijack(&mut vm, call, arguments);
            let outcome = vm
                .wait()
                .failure(&[&format!("forbidden system call {call};")]);
            assert_eq!(outcome.status.code(), Some(128 + libc::SIGSYS));
        }
    }

    mod as_root {
        use integration::linux::{Network, Scratch, TAP, on_host};
        use integration::{Process, files};

        use super::*;

        /// Starts a VM with every lasting kind of thread, and has each make a forbidden call.
        fn assert_named_on(threads: &[&str], launcher: &str) {
            let (_network, scratch) = (Network::enter(), Scratch::new(8));
            let (disk, kernel) = (scratch.path("disk"), files::guest("devices"));
            on_host(&format!("truncate -s 1M {disk}"));
            for thread in threads {
                let mut command = std::process::Command::new("env");
                command.args([launcher, "hartbreak", "run", "--kernel", &kernel]);
                command.args(["--disk", &disk, "--net", &format!("tap={TAP}")]);
                let mut vm = Process::spawn(&mut command);
                vm.send("wd");
                vm.wait_for("status 0");
                // A thread that sleeps is past setting its signal mask.
                let mut tid = None;
                integration::eventually("the thread sleeps", || {
                    let tasks = fs::read_dir(format!("/proc/{}/task", vm.id())).unwrap();
                    let mut stats = tasks.flat_map(|t| fs::read_to_string(t?.path().join("stat")));
                    let asleep = format!(" ({thread}) S ");
                    tid = stats.find_map(|stat| stat.split_once(&asleep)?.0.parse().ok());
                    tid.is_some()
                });
                hijack_thread(tid.unwrap(), libc::SYS_socket, [0, 1, 0]);
                let named = format!("forbidden system call {};", libc::SYS_socket);
                vm.wait().failure(&[&named]);
            }
        }

        #[test]
        fn a_forbidden_call_is_named_on_every_thread() {
            assert_named_on(&["hartbreak", "output", "disk", "net"], "--");
        }

        #[test]
        fn a_forbidden_call_is_named_although_our_parent_blocked_the_signal() {
            assert_named_on(&["output"], "--block-signal=SYS");
        }
    }
}
