//! Mistakes by the user or the guest get a clear error, and harm nothing.

use std::fs::{self, File};
use std::io::Read;

use integration::{Qmp, Vm, files, run, temp_dir};

use crate::flat::{DEBUG_CONSOLE, Flat, NOWHERE, PMU_ALIAS, SSE_ALIAS};
use crate::{paused, status};

fn head(path: &str, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut file = File::open(path).unwrap().take(length);
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_wrong_or_truncated_kernel_is_named_with_its_fault() {
    let elf = fs::read(files::built_in_guest()).unwrap();
    let patched = |offset: usize, byte| {
        let mut copy = elf.clone();
        copy[offset] = byte;
        copy
    };
    let dir = temp_dir();
    let path = dir.path().join("kernel").display().to_string();
    for (content, cause) in [
        (Vec::new(), "empty"),
        (b"<html>404 Not Found</html>\r\n".to_vec(), "text file"),
        (vec![0; 4096], "not code"),
        (elf[..20].to_vec(), "truncated"),
        (elf[..5000].to_vec(), "truncated"),
        (head(&files::linux(), 100_000), "truncated"),
        (patched(4, 1), "32-bit"),
        (patched(18, 62), "another architecture"),
        (fs::read(files::busybox()).unwrap(), "RAM starts at"),
    ] {
        fs::write(&path, &content).unwrap();
        run(&["--kernel", &path]).failure(&[&path, cause]);
        assert!(fs::read(&path).unwrap() == content, "the file has changed");
    }
}

#[test]
fn a_file_that_cannot_be_opened_is_named() {
    let dir = temp_dir();
    let folder = dir.path().to_str().unwrap();
    let missing = format!("{folder}/no/such");
    for option in ["--kernel", "--initrd", "--trace", "--qmp"] {
        run(&[option, &missing]).failure(&[&missing, "no such file"]);
        run(&[option, folder]).failure(&[folder]);
    }
}

#[test]
fn memory_that_cannot_be_had_or_cannot_hold_the_guest_is_refused() {
    run(&["--memory", "1M"]).failure(&["too little memory", "--memory"]);
    run(&["--memory", "16M", "--kernel", &files::linux()]).failure(&["too little memory"]);
    for size in ["0", "lots", "1000000T", "99999999999999999999"] {
        run(&["--memory", size]).failure(&["--memory"]);
    }
}

#[test]
fn a_number_of_vcpus_that_cannot_be_had_is_refused() {
    run(&["--cpus", "100000"]).failure(&["too many vCPUs", "at most"]);
    for count in ["0", "many", "18446744073709551615"] {
        run(&["--cpus", count]).failure(&["--cpus"]);
    }
}

#[test]
fn a_socket_in_use_stays_with_its_vm_and_a_dead_ones_is_reused() {
    let mut first = paused();
    drop(first.connect());
    run(&["--qmp", &first.socket()]).failure(&[&first.socket(), "in use"]);
    assert_eq!(status(&mut first.qmp()), "prelaunch");

    first.signal(libc::SIGKILL);
    first.wait();
    assert!(fs::exists(first.socket()).unwrap());
    let args = ["run", "--paused", "--qmp", &first.socket()];
    let _second = integration::Process::spawn(&mut integration::hartbreak(&args));
    assert_eq!(status(&mut Qmp::connect(first.socket())), "prelaunch");
}

#[test]
fn no_file_is_lost_to_a_misplaced_option() {
    let dir = temp_dir();
    let path = dir.path().join("precious").display().to_string();
    fs::copy(files::guest("tiny"), &path).unwrap();
    let content = fs::read(&path).unwrap();
    run(&["--qmp", &path]).failure(&[&path, "not a socket"]);
    run(&["--kernel", &path, "--trace", &path]).failure(&[&path]);
    run(&["--trace", &path, "--memory", "1M"]).failure(&["memory"]);
    assert_eq!(fs::read(&path).unwrap(), content);
}

#[test]
fn a_socket_path_that_is_too_long_is_refused() {
    let dir = temp_dir();
    let path = dir.path().join("s".repeat(200)).display().to_string();
    run(&["--qmp", &path]).failure(&[&path, "shorter"]);
}

#[test]
fn a_failed_launch_leaves_no_socket() {
    let mut vm = Vm::start(&["--kernel", "missing"]);
    vm.wait().failure(&["missing"]);
    assert!(!fs::exists(vm.socket()).unwrap());
}

#[test]
fn a_wild_pointer_in_a_call_is_an_error_for_the_guest() {
    let (read_attributes, write_attributes, set_snapshot) = (0, 1, 7);
    let (local_high_ras, priority) = (0, 1);
    let attributes = [local_high_ras, priority, 1, NOWHERE, 0];
    let guest = Flat::default()
        .ecall(SSE_ALIAS, read_attributes, &attributes)
        .print_error()
        .ecall(SSE_ALIAS, write_attributes, &attributes)
        .print_error()
        .ecall(PMU_ALIAS, set_snapshot, &[NOWHERE, 0, 0])
        .print_error()
        .ecall(DEBUG_CONSOLE, 0, &[16, NOWHERE, 0])
        .print_error();
    // INVALID_ADDRESS is -5. The debug console's specification asks for INVALID_PARAM, -3.
    assert_eq!(guest.run().success().stdout, "5553");
}

#[test]
fn a_wild_load_or_store_is_reported() {
    for guest in [
        Flat::default().load(NOWHERE),
        Flat::default().store_byte(NOWHERE, 1),
    ] {
        let outcome = guest.run().success();
        for fact in ["hart 0", "pc 0x8020", "0x60000000"] {
            assert!(outcome.stderr.contains(fact), "{outcome}");
        }
    }
}

#[test]
fn a_wild_jump_or_atomic_ends_the_vm_and_says_where() {
    Flat::default()
        .jump(NOWHERE)
        .run()
        .failure(&["crashed", "hart 0", "pc 0x60000000"]);
    Flat::default()
        .atomic_add(NOWHERE)
        .run()
        .failure(&["crashed", "hart 0", "pc 0x8020"]);
}

mod as_root {
    use std::process::Command;

    use integration::Process;

    #[test]
    fn a_host_without_kvm_is_told_how_to_get_it() {
        // The empty /dev exists only in the command's own mount namespace.
        let script = "mount -t tmpfs none /dev && exec hartbreak run";
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "sh", "-c", script]);
        Process::run(&mut unshare).failure(&["/dev/kvm", "kvm module"]);
    }

    #[test]
    fn a_user_outside_the_kvm_group_is_told_to_join_it() {
        let mut setpriv = Command::new("setpriv");
        setpriv.args([
            "--reuid=1000",
            "--regid=1000",
            "--clear-groups",
            "hartbreak",
            "run",
        ]);
        Process::run(&mut setpriv).failure(&["/dev/kvm", "group"]);
    }
}
