//! No output harms a file that is in use, or an earlier file.

use integration::{Process, Qmp, eventually, json};

use crate::{Folder, PROFILE};

/// Each command that writes to the file that is named after it. `snapshot` is the last.
const OUTPUTS: [&str; 6] = [
    "hartbreak run --serial",
    "hartbreak run --trace",
    "hartbreak run --dump-dtb",
    "hartbreak profile --qmp qmp --rate 2000 --duration 10ms -o",
    "hartbreak dump --qmp qmp --force",
    "hartbreak snapshot --qmp qmp --then resume --force",
];

#[track_caller]
fn assert_refused(folder: &Folder, outputs: &[&str], name: &str, why: &str) {
    for output in outputs {
        folder.sh(&format!("{output} {name}")).failure(&[why]);
    }
}

/// A profile that is under way, and will not end by itself.
fn long_profile(folder: &Folder, options: &str) -> Process {
    let line = format!("hartbreak profile --qmp qmp --rate 2000 --duration 1h {options}");
    let profile = folder.spawn(&line);
    // It catches SIGTERM from the moment that it asks for samples.
    let status = format!("/proc/{}/status", profile.id());
    eventually("the profile has begun", || {
        let status = std::fs::read_to_string(&status).unwrap();
        let caught = status.lines().find_map(|l| l.strip_prefix("SigCgt:\t"));
        let caught = u64::from_str_radix(caught.unwrap(), 16).unwrap();
        status.contains("hartbreak") && caught >> (libc::SIGTERM - 1) & 1 == 1
    });
    profile
}

#[test]
fn a_running_vms_files_are_refused_by_any_name() {
    let folder = Folder::new();
    let setup = "for f in disk shared initrd; do yes $f | head -c 4096 > $f; done
        ln disk hard; ln -s initrd soft";
    folder.sh(setup).success();
    let _vm = folder.start("--qmp qmp --disk disk --disk shared,ro --initrd initrd");
    let state = || folder.sh("ls -iA; cksum disk shared initrd kernel").stdout;
    let before = state();
    for (name, why) in [
        ("hard", "in use as a disk"),
        ("/proc/self/fd/7 7<shared", "in use as a disk"),
        ("kernel", "in use as a kernel"),
        ("soft", "in use as a kernel, initrd"),
    ] {
        assert_refused(&folder, &OUTPUTS, name, why);
    }
    for name in ["- >> disk", "/dev/stdout 1<> disk"] {
        assert_refused(&folder, &OUTPUTS[..4], name, "in use as a disk");
    }
    assert_eq!(state(), before);
    // A build may still rewrite the kernel for the next boot.
    folder.sh("cp initrd kernel").success();
}

#[test]
fn a_commands_own_inputs_are_refused() {
    let folder = Folder::new();
    folder.sh("cp kernel file; ln file link").success();
    let before = folder.read("file");
    for input in ["--disk file", "--disk file,ro", "--initrd file"] {
        assert_refused(&folder, &OUTPUTS[..3], &format!("link {input}"), "in use");
    }
    let _vm = folder.start("--qmp qmp");
    assert_refused(&folder, &OUTPUTS[3..4], "link --symbols file", "in use");
    let _profile = long_profile(&folder, "--symbols file");
    assert_refused(&folder, &OUTPUTS[..1], "link", "in use");
    assert!(folder.read("file") == before);
}

#[test]
fn only_a_snapshot_replaces_the_snapshot_under_a_vm() {
    let folder = Folder::new();
    let _first = folder.start("--qmp qmp");
    let save = format!("{} saved", OUTPUTS[5]);
    folder.sh(&save).success();
    let restored = folder.spawn("hartbreak run --restore saved --qmp restored");
    Qmp::connect(folder.path("restored")).call("query-status", json!({}));
    assert_refused(&folder, &OUTPUTS[..5], "saved", "snapshot");
    // Even opening it for writing would have made the VM copy its memory out.
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", restored.id()));
    assert!(maps.unwrap().contains("/saved"));
    folder.sh(&save).success();
}

#[test]
fn a_log_can_be_shared_but_not_attached_or_replaced() {
    let folder = Folder::new();
    folder.sh("echo earlier > log").success();
    let vm = folder.start("--qmp qmp --trace log");
    for disk in ["log", "log,ro"] {
        let attach = format!("hartbreak run --disk {disk}");
        folder.sh(&attach).failure(&["in use", "log"]);
    }
    assert_refused(&folder, &OUTPUTS[2..], "log", "log of a running VM");
    let share = "hartbreak run --serial log --trace log";
    folder.sh(share).success();
    let log = String::from_utf8(folder.read("log")).unwrap();
    assert!(log.starts_with("earlier\n") && log.contains("Powering off"));
    drop(vm);
    folder.sh("hartbreak run --disk log").success();
}

#[test]
fn a_file_that_comes_into_use_during_a_profile_is_not_replaced() {
    let folder = Folder::new();
    folder.sh("echo data > disk").success();
    let _vm = folder.start("--qmp qmp");
    let mut profile = long_profile(&folder, "-o disk");
    let _user = folder.start("--disk disk");
    profile.signal(libc::SIGTERM);
    profile.wait().failure(&["in use"]);
    assert_eq!(folder.read("disk"), b"data\n");
}

#[test]
fn a_file_is_replaced_only_by_a_whole_one_and_keeps_its_mode_and_links() {
    let folder = Folder::new();
    let _vm = folder.start("--qmp qmp");
    for output in &OUTPUTS[2..4] {
        let setup = "echo earlier > old; chmod 640 old; ln -sf old link; ln -sf new dangling";
        folder.sh(setup).success();
        let cut_short = format!("prlimit --fsize=3 {output} link");
        folder.sh(&cut_short).failure(&["too large"]);
        assert_eq!(folder.read("old"), b"earlier\n");
        assert_eq!(folder.list(), "dangling kernel link old qmp");

        let whole = format!("umask 2; {output} link; {output} dangling");
        folder.sh(&whole).success();
        assert_ne!(folder.read("old"), b"earlier\n");
        assert_eq!(folder.sh("stat -c %a old new").stdout, "640\n664\n");
        let protected = format!("chmod 444 new; {output} new");
        folder.sh(&protected).failure(&["permission denied"]);
        folder.sh("rm -f new").success();
    }
}

#[test]
fn pipes_devices_and_standard_output_are_written_in_place() {
    let folder = Folder::new();
    let _vm = folder.start("--qmp qmp");
    folder.sh("mkfifo fifo").success();
    let marks = ["Powering off", "sse register", "riscv,isa", "main"];
    for (output, mark) in OUTPUTS.iter().zip(marks) {
        let output = output.replace("--qmp", "--top 0 --qmp");
        let script = format!(
            "{output} /dev/null
            cat fifo > piped & {output} fifo; wait
            {{ echo before; {output} /dev/stdout; echo after; }} > redirected
            grep -q '{mark}' piped; grep -q '{mark}' redirected
            test $(head -n 1 redirected) = before; tail -n 1 redirected | grep -q after"
        );
        folder.sh(&script).success();
    }
    let unnamed = format!("exec 7<> gone; rm gone; {PROFILE} -o /dev/fd/7; test -s /dev/fd/7");
    folder.sh(&unnamed).success();
}

mod as_root {
    use super::*;

    #[test]
    fn a_block_device_is_refused_by_any_node_and_so_is_the_file_behind_it() {
        let folder = Folder::new();
        // An MBR with one partition, of 64 sectors from sector 8.
        let mut image = vec![0; 65536];
        (image[450], image[454], image[458]) = (0x83, 8, 64);
        image[510..512].copy_from_slice(&[0x55, 0xaa]);
        std::fs::write(folder.path("image"), image).unwrap();
        let attach = "losetup -f; losetup -P -f image";
        let device = folder.sh(attach).success().stdout.trim().to_owned();
        let nodes = format!("test -b {device}p1; cp -a {device} node");
        folder.sh(&nodes).success();
        let _vm = folder.start(&format!("--qmp qmp --disk {device}"));
        let before = folder.read("image");
        for name in ["node", &format!("{device}p1")] {
            assert_refused(&folder, &OUTPUTS, name, "block device");
        }
        assert_refused(&folder, &OUTPUTS, "image", &device);
        assert!(folder.read("image") == before && folder.read("node") == before);
        // The device goes once the VM has closed it.
        folder.sh(&format!("losetup -d {device}")).success();
    }

    #[test]
    fn a_log_cannot_be_attached_through_a_loop_device() {
        let folder = Folder::new();
        folder.sh("truncate -s 4096 log").success();
        let _vm = folder.start("--trace log");
        let attach = "device=$(losetup -f); losetup $device log; trap 'losetup -d $device' EXIT
            hartbreak run --disk $device";
        folder.sh(attach).failure(&["log of a running VM"]);
    }
}
