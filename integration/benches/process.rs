//! What a VM costs as a process: its launch, its memory and its control socket.
#![cfg(target_arch = "riscv64")]

use std::fs;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use integration::report::{self, Table, median};
use integration::{Process, Qmp, TempDir, Vm, eventually, files, json, temp_dir};

/// A VMM's name, and its command for one hart with 256 MiB, up to the kernel's path.
type Vmm = (&'static str, String);

fn ours(options: &str) -> Vmm {
    (
        "Hartbreak",
        format!("{} run {options} --kernel", files::hartbreak()),
    )
}

fn qemu() -> Vmm {
    let machine = "-M virt,aia=aplic-imsic -accel kvm -cpu host -m 256M -nodefaults -display none";
    ("QEMU", format!("qemu-system-riscv64 {machine} -kernel"))
}

fn peers() -> Vec<Vmm> {
    // With --nodefaults, kvmtool crashes unless it has a command line for the guest.
    let options = "run --cpus 1 --mem 256 --nodefaults --params x --network mode=none --kernel";
    let kvmtool = files::kvmtool().map(|lkvm| ("kvmtool", format!("{lkvm} {options}")));
    kvmtool.into_iter().chain([qemu()]).collect()
}

fn command((_, line): &Vmm, kernel: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(kernel);
    command
}

/// Writes a guest that waits for ever: `tiny`, with other code after its Image header.
fn sleeper(dir: &TempDir) -> String {
    let (wfi, jump_back) = (0x1050_0073_u32, 0xffdf_f06f_u32);
    let mut image = fs::read(files::guest("tiny")).unwrap();
    image[64..72].copy_from_slice([wfi, jump_back].map(u32::to_le_bytes).as_flattened());
    let path = dir.path().join("sleeper");
    fs::write(&path, image).unwrap();
    path.display().to_string()
}

fn children_cpu_time() -> f64 {
    // SAFETY: the structure is plain numbers, and the call writes nothing else.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage), 0);
        usage
    };
    let nanoseconds = |time: libc::timeval| time.tv_sec as f64 * 1e9 + time.tv_usec as f64 * 1e3;
    nanoseconds(usage.ru_utime) + nanoseconds(usage.ru_stime)
}

/// The median CPU time of `command`, after a run that warms the caches. Elapsed time would count
/// idling as instructions.
fn cpu_time(command: &mut Command) -> f64 {
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut once = || {
        let before = children_cpu_time();
        let mut child = command.spawn().unwrap();
        // At the end of its input, a VMM might spin or leave early.
        let _input = child.stdin.take();
        assert!(child.wait().unwrap().success(), "{command:?} failed");
        children_cpu_time() - before
    };
    once();
    median((0..5).map(|_| once()))
}

fn empty_program() -> f64 {
    let dir = temp_dir();
    let empty = dir.path().join("empty");
    fs::copy(env!("CARGO_BIN_EXE_empty"), &empty).unwrap();
    cpu_time(&mut Command::new(empty))
}

#[test]
fn launch() {
    let empty = empty_program();
    let cost = |vmm: &Vmm| cpu_time(&mut command(vmm, &files::guest("tiny"))) - empty;
    let mut table = Table::new("Launch to power-off: CPU time, less that of an empty program");
    let peers: Vec<_> = peers().iter().map(|peer| (peer.0, cost(peer))).collect();
    let [open, sandboxed] = ["--no-sandbox", ""].map(|options| cost(&ours(options)));
    for (work, ours) in [
        ("1 hart, 256 MiB, no sandbox", open),
        ("1 hart, 256 MiB", sandboxed),
    ] {
        let row = table.row(work, ours, report::unit());
        for &(name, figure) in &peers {
            row.peer(name, figure);
            if name == "kvmtool" {
                row.at_most_counted(figure);
            }
        }
    }
    table
        .row("added by the sandbox", sandboxed - open, report::unit())
        .at_most_counted(800_000.0);
    for (work, options) in [
        ("1 hart, 64 GiB", "--memory 64G"),
        ("8 harts, 256 MiB", "--cpus 8"),
        ("with a control socket", "--qmp /tmp/launch.sock"),
    ] {
        table.row(work, cost(&ours(options)), report::unit());
    }
    let built_in = cpu_time(&mut integration::hartbreak(&["run"])) - empty;
    table.row("the built-in guest", built_in, report::unit());
    table.print();
}

#[test]
fn control_socket() {
    let round_trip = |qmp: &mut Qmp, name: &str, arguments| {
        let message = json!({"execute": name, "arguments": arguments}).to_string();
        median((0..101).map(|_| {
            let start = Instant::now();
            qmp.send(&message);
            qmp.result().unwrap();
            start.elapsed().as_secs_f64() * 1e9
        }))
    };
    let qemu_status = {
        let dir = temp_dir();
        let socket = dir.path().join("qmp");
        let listen = format!("unix:{},server=on,wait=off", socket.display());
        let _qemu = Process::spawn(command(&qemu(), &sleeper(&dir)).args(["-qmp", &listen]));
        round_trip(&mut Qmp::connect(socket), "query-status", json!({}))
    };

    // The guest's handler for this event prints nothing.
    let mut vm = Vm::start(&["--cmdline", "idle quiet"]);
    vm.wait_for("idle: ready");
    let mut qmp = vm.qmp();
    let mut table = Table::new("Control socket: request to reply");
    for (name, arguments) in [
        ("query-status", json!({})),
        ("query-sse", json!({})),
        (
            "inject-sse",
            json!({"event": "local-software", "wait": true, "timeout": 120}),
        ),
    ] {
        let row = table.row(name, round_trip(&mut qmp, name, arguments), report::unit());
        row.peer("QEMU's query-status", qemu_status);
        if name == "inject-sse" {
            row.at_most_counted(qemu_status / 4.0);
        }
    }
    table.print();

    let empty = empty_program();
    let mut table =
        Table::new("Command line: the client's CPU time, less that of an empty program");
    for line in ["status", "inject local-software --wait --timeout 2m"] {
        let mut client = integration::hartbreak(&line.split(' ').collect::<Vec<_>>());
        let cost = cpu_time(client.args(["--qmp", &vm.socket()])) - empty;
        table.row(line, cost, report::unit());
    }
    table.print();
}

/// The numbers after `key` in a file of `/proc`.
fn fields(text: &str, key: &str) -> Vec<f64> {
    let values = text.lines().filter_map(|line| line.strip_prefix(key));
    let number = |value: &str| value.trim_end_matches("kB").trim().parse().unwrap();
    values.map(number).collect()
}

/// The KiB of `key` in all mappings but guest RAM, which is the only one of 256 MiB.
fn outside_ram(process: &Process, key: &str) -> f64 {
    let maps = fs::read_to_string(format!("/proc/{}/smaps", process.id())).unwrap();
    let mappings = fields(&maps, "Size:").into_iter().zip(fields(&maps, key));
    let small = mappings.filter(|&(size, _)| size < 200.0 * 1024.0);
    small.map(|(_, amount)| amount).sum()
}

/// How often its threads have gone to sleep.
fn sleeps(process: &Process) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let status =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok());
    status
        .flat_map(|status| fields(&status, "voluntary_ctxt_switches:"))
        .sum()
}

/// Waits until the VM's hart has run its `wfi`, which is where KVM blocks it.
fn settle(process: &mut Process) {
    let tasks = format!("/proc/{}/task", process.id());
    eventually("the guest idles", || {
        assert!(process.is_running(), "the VM has ended");
        let mut threads = fs::read_dir(&tasks).unwrap().flatten();
        threads.any(|thread| {
            let place = fs::read_to_string(thread.path().join("wchan"));
            place.is_ok_and(|place| place.starts_with("kvm_vcpu_"))
        })
    });
}

mod counted {
    use super::*;

    #[test]
    fn idle_vm() {
        let dir = temp_dir();
        let kernel = sleeper(&dir);
        let measure = |vmm: &Vmm| {
            let mut vm = Process::spawn(&mut command(vmm, &kernel));
            settle(&mut vm);
            thread::sleep(Duration::from_secs(1));
            let before = sleeps(&vm);
            thread::sleep(Duration::from_secs(5));
            let wake_ups = sleeps(&vm) - before;
            [
                outside_ram(&vm, "Anonymous:"),
                outside_ram(&vm, "Rss:"),
                wake_ups,
            ]
        };
        let figures = measure(&ours(""));
        let peers: Vec<_> = peers().iter().map(|peer| (peer.0, measure(peer))).collect();
        let mut table = Table::new("An idle VM with 1 hart");
        let rows = [
            ("anonymous memory outside guest RAM", "KiB", 512.0),
            ("resident memory outside guest RAM", "KiB", 2560.0),
            ("wake-ups in 5 s", "", 0.0),
        ];
        for (index, (work, unit, limit)) in rows.into_iter().enumerate() {
            let row = table.row(work, figures[index], unit).at_most(limit);
            for (name, figures) in &peers {
                row.peer(name, figures[index]);
            }
        }
        table.print();
    }

    #[test]
    fn a_hundred_vms() {
        let dir = temp_dir();
        let kernel = sleeper(&dir);
        let free = || fields(&fs::read_to_string("/proc/meminfo").unwrap(), "MemFree:")[0];
        let (free_before, time_before) = (free(), children_cpu_time());
        let start = |_| Process::spawn(&mut command(&ours(""), &kernel));
        let mut vms: Vec<_> = (0..100).map(start).collect();
        vms.iter_mut().for_each(settle);
        let memory = free_before - free();
        drop(vms);
        let time = children_cpu_time() - time_before;
        let mut table = Table::new("Each of 100 idle VMs on one host");
        table.row(
            "CPU time from start to SIGKILL",
            time / 100.0,
            report::unit(),
        );
        table.row(
            "host memory, with the kernel's and guest RAM",
            memory / 100.0,
            "KiB",
        );
        table.print();
    }
}
