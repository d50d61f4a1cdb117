//! Restoring a 256 MiB Linux guest beside booting it, and saving and dumping it beside QEMU.
//!
//! Each figure is the CPU time of the VMM's process, guest included, so that waiting adds nothing.
#![cfg(target_arch = "riscv64")]

use std::fs;
use std::process::Command;

use integration::linux::{CMDLINE, Guest, Shell};
use integration::report::{Table, unit};
use integration::{Process, Qmp, Vm, files, json};

/// The nanoseconds that a process has run for.
fn cpu_time(process: &Process) -> f64 {
    // SAFETY: all zeros is a valid `timespec`, and the calls only fill in what they are lent.
    let time = unsafe {
        let (mut clock, mut time) = (0, std::mem::zeroed::<libc::timespec>());
        libc::clock_getcpuclockid(process.id().cast_signed(), &raw mut clock);
        assert_eq!(libc::clock_gettime(clock, &raw mut time), 0);
        time
    };
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}

fn cost(process: &Process, work: impl FnOnce()) -> f64 {
    let before = cpu_time(process);
    work();
    cpu_time(process) - before
}

/// Has a VMM write to a new file, by a command that names the descriptor `out`.
fn write(qmp: &mut Qmp, path: &str, command: &str, arguments: integration::Value) {
    let file = fs::File::create(path).unwrap();
    qmp.call_with_fd("getfd", json!({"fdname": "out"}), &file)
        .unwrap();
    qmp.call(command, arguments);
}

fn dump(qmp: &mut Qmp, path: &str) {
    write(
        qmp,
        path,
        "dump-guest-memory",
        json!({"paging": false, "protocol": "fd:out"}),
    );
    fs::remove_file(path).unwrap();
}

/// What QEMU takes to dump the guest. It cannot save one: QEMU 10 aborts when asked to migrate.
fn peer(guest: &Guest) -> f64 {
    let machine = "-M virt,aia=aplic-imsic -accel kvm -cpu host -m 256M -nodefaults -display none";
    let (kernel, initrd, socket) = (files::linux(), guest.initrd(), guest.path("qmp"));
    let mut command = Command::new("qemu-system-riscv64");
    command.args(machine.split(' ')).args(["-serial", "stdio"]);
    command.args(["-qmp", &format!("unix:{socket},server,nowait")]);
    command.args(["-kernel", &kernel, "-initrd", &initrd, "-append", CMDLINE]);
    let mut vm = Process::spawn(&mut command);
    let mut qmp = Qmp::connect(socket);
    vm.ready();
    qmp.call("stop", json!({}));
    cost(&vm, || dump(&mut qmp, &guest.path("peer")))
}

#[test]
fn linux() {
    let guest = Guest::new(&[], "");
    let path = guest.path("snapshot");
    let mut vm = guest.start("", &["--disable-ext", "pmu"]);
    vm.ready();
    let (boot, mut qmp) = (cpu_time(&vm), vm.qmp());
    qmp.call("stop", json!({}));
    let dumped = cost(&vm, || dump(&mut qmp, &path));
    let saved = cost(&vm, || {
        write(&mut qmp, &path, "save-snapshot", json!({"fdname": "out"}))
    });
    drop(vm);

    // Paused, it does all but the last call to KVM. It answers on the socket only when it has.
    let restore = |args: &[&str]| {
        let mut vm = Vm::start(&[&["--restore", &path, "--paused"], args].concat());
        vm.qmp();
        cpu_time(&vm)
    };
    let (restored, verified) = (restore(&[]), restore(&["--verify"]));
    let mut vm = Vm::start(&["--restore", &path]);
    assert_eq!(vm.sh("echo back"), "back");
    let answered = cpu_time(&vm);
    drop(vm);

    let mut table = Table::new("Snapshots and dumps of Linux in 256 MiB");
    table.row("boot to a shell", boot, unit());
    (table.row("restore, to the first instruction", restored, unit())).at_most(boot / 100.0);
    table.row("restore, until the shell has answered", answered, unit());
    table.row("restore with --verify", verified, unit());
    table.row("snapshot", saved, unit());
    table.row("dump", dumped, unit()).peer("QEMU", peer(&guest));
    table.print();
}
