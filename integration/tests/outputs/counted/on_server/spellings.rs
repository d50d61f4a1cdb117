//! What a user of QEMU or perf types does what they mean, or is refused with what to type.

use std::os::unix::net::UnixStream;

use crate::{Folder, PROFILE};

#[test]
fn qemus_unix_sockets_serve_the_vm_and_its_clients() {
    let folder = Folder::new();
    let _vm = folder.start("--qmp unix:q.sock,server,nowait --gdb unix:g,server=on,wait=off");
    assert_eq!(folder.list(), "g kernel q.sock");
    for socket in ["q.sock", "unix:q.sock", "unix:q.sock,server,nowait"] {
        let status = format!("hartbreak status --qmp {socket}");
        folder.sh(&status).success();
    }
    UnixStream::connect(folder.path("g")).unwrap();
}

#[test]
fn standard_output_files_and_nothing_can_be_named_as_in_qemu() {
    let folder = Folder::new();
    for name in ["stdio", "mon:stdio", "-"] {
        let typed = format!("printf 'ehello.q' | hartbreak run --kernel kernel --serial {name}");
        assert_eq!(folder.sh(&typed).success().stdout, "ready\nhello");
    }
    let stdout = |line: &str| folder.sh(line).success().stdout;
    assert_eq!(stdout("hartbreak run --serial none --trace null"), "");
    let trace = stdout("hartbreak run --serial null --trace -");
    assert!(trace.contains("sse register") && !trace.contains("Powering off"));
    assert!(stdout("hartbreak run --dump-dtb - | dtc -I dtb").contains("riscv,isa"));
    assert_eq!(folder.list(), "kernel");
    stdout("hartbreak run --serial file:log --trace ./stdio");
    assert_eq!(folder.list(), "kernel log stdio");

    let _vm = folder.start("--qmp qmp");
    let profile = folder.sh(&format!("{PROFILE} -o -")).success();
    let count = |line: &str| line.rsplit_once(' ').unwrap().1.parse::<u32>().unwrap();
    assert!(profile.stdout.lines().map(count).sum::<u32>() > 0);
    assert!(profile.stderr.contains("samples of busy harts"));
}

#[test]
fn what_is_not_served_is_refused_with_what_to_type() {
    let folder = Folder::new();
    let _vm = folder.start("--qmp qmp");
    for (line, advice) in [
        ("run --gdb :1234", "target remote gdb.sock"),
        ("run --gdb tcp::1234", "target remote gdb.sock"),
        ("run --qmp tcp:localhost:4444,server,nowait", "vm.sock"),
        ("run --qmp stdio", "./stdio"),
        ("run --qmp unix:q.sock,server", "--paused"),
        ("status --qmp localhost:4444", "vm.sock"),
        ("run --serial pty", "./pty"),
        ("run --serial telnet::4321,server", "- for standard output"),
        ("run --dump-dtb tree.dts", "dtc"),
        ("profile --qmp qmp -o perf.data", ".folded"),
        ("profile --qmp qmp -o cpu.pb.gz", ".svg"),
        ("snapshot --qmp qmp -", "regular file"),
        ("dump --qmp qmp core.gz", "compress"),
    ] {
        let outcome = folder.sh(&format!("hartbreak {line}")).failure(&[advice]);
        assert_eq!(outcome.status.code(), Some(2));
    }
    assert_eq!(folder.list(), "kernel qmp");
}
