//! What `cargo xtask dist` makes. Link-time optimisation can break what works in other builds.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use integration::linux::on_host;
use integration::{Process, TempDir, files, temp_dir};

/// Gives this host a `/usr` that can be written, and leaves only installed programs on the path.
fn prepare_host() -> TempDir {
    let dir = temp_dir();
    on_host(&format!(
        "cd {}; mkdir -p upper/local work /var/lib/dpkg /var/log; rm \"$HARTBREAK_FILES/bin/hartbreak\"
        modprobe overlay; mount -t overlay -o lowerdir=/usr,upperdir=upper,workdir=work none /usr",
        dir.path().display()
    ));
    dir
}

/// Runs `program` for an ordinary user, with nothing in its environment but the path.
fn as_user(program: &str) -> Command {
    let mut command = Command::new(program);
    let kvm = on_host("stat -c%g /dev/kvm").trim().parse().unwrap();
    command.uid(1000).gid(kvm).env_clear().current_dir("/");
    command.env("PATH", "/usr/local/bin:/usr/bin:/busybox");
    command
}

fn check_installed(prefix: &str) {
    let output = crate::do_the_main_job(&mut as_user("sh"));
    assert!(output.contains("linked statically"), "{output}");

    let read = |file: &str| {
        let cat = if file.ends_with(".gz") { "zcat" } else { "cat" };
        let read = format!("{cat} {prefix}/share/{file}");
        Process::run(as_user("sh").args(["-c", &read]))
            .success()
            .stdout
    };
    for (file, text) in [
        ("man/man1/hartbreak.1.gz", "hartbreak\\-inject(1)"),
        ("man/man1/hartbreak-run.1.gz", "\\-\\-cpus"),
        ("man/man1/hartbreak-quit.1.gz", "End a VM at once"),
        ("man/man1/hartbreak-bridge-install.1.gz", "as root"),
        ("hartbreak/guest.elf", "sse_entry"),
        ("zsh/vendor-completions/_hartbreak", "--cpus"),
        ("fish/vendor_completions.d/hartbreak.fish", "-l cpus"),
        ("doc/hartbreak/docs/cli.md", "--cpus"),
        ("doc/hartbreak/copyright", "kvm-ioctls v"),
        ("doc/hartbreak/copyright", "buddy_system_allocator v"),
        ("doc/hartbreak/copyright", "GNU LESSER GENERAL PUBLIC"),
        ("doc/hartbreak/copyright", "COMMON DEVELOPMENT AND"),
    ] {
        assert!(read(file).contains(text), "{file} lacks {text}");
    }
    let complete = format!(
        ". {prefix}/share/bash-completion/completions/hartbreak
        COMP_WORDS=(hartbreak run --cp) COMP_CWORD=2; _hartbreak hartbreak --cp run; echo $COMPREPLY"
    );
    let completed = Process::run(as_user("bash").args(["-c", &complete])).success();
    assert_eq!(completed.stdout, "--cpus\n");
}

/// The value of `key` in one of the `.deb`'s units.
fn setting(unit: &str, key: &str) -> String {
    let unit = fs::read_to_string(format!("/usr/lib/systemd/system/{unit}.service")).unwrap();
    let mut values = unit.lines().filter_map(|line| line.strip_prefix(key));
    values
        .find_map(|rest| rest.strip_prefix('='))
        .unwrap()
        .into()
}

mod as_root {
    mod alone {
        use super::super::*;

        mod on_plain {
            use super::*;

            #[test]
            fn the_tarball_does_the_main_job() {
                let _host = prepare_host();
                on_host(&format!(
                    "tar -xf {}.tar.gz -C /usr/local --strip-components=1 --no-overwrite-dir",
                    files::dist()
                ));
                check_installed("/usr/local");
            }
        }

        mod on_server {
            use super::*;

            #[test]
            fn the_deb_does_the_main_job_and_can_be_upgraded_and_removed() {
                let dir = prepare_host();
                // The host was unpacked, not installed, and lacks some programs that dpkg looks for.
                let dpkg = |args: &str| on_host(&format!("dpkg --force-bad-path {args}"));
                let install = format!("--install {}.deb", files::dist());
                dpkg(&install);
                on_host(&setting("hartbreak-bridge", "ExecStart"));
                check_installed("/usr");

                // The VM's unit, with its specifiers and variables filled in as systemd would.
                let start = setting("hartbreak@", "ExecStart");
                let start = start.replace("%t/hartbreak/%i", dir.path().to_str().unwrap());
                let mut shell = Command::new("sh");
                shell.args(["-c", &format!("exec {start}")]);
                let mut vm = Process::spawn(shell.env("OPTIONS", "--cmdline idle"));
                vm.wait_for("idle: ready");
                dpkg(&install);
                on_host("hartbreak bridge status");
                vm.signal(libc::SIGTERM);
                let status = vm.wait().status.code().unwrap();
                assert_eq!(
                    status.to_string(),
                    setting("hartbreak@", "SuccessExitStatus")
                );

                dpkg("--remove hartbreak");
                for path in ["/usr/bin/hartbreak", "/sys/fs/bpf/hartbreak"] {
                    assert!(!fs::exists(path).unwrap(), "{path} is left");
                }
            }
        }
    }
}

mod outside {
    use integration::not_run;

    use super::*;

    #[test]
    fn systemd_finds_no_fault_in_the_units() {
        if on_host("command -v systemd-analyze || true").is_empty() {
            not_run("needs systemd-analyze");
        }
        let root = temp_dir();
        let root = root.path().display();
        let faults = on_host(&format!(
            "dpkg-deb --extract {}.deb {root}; cd {root}/usr/lib/systemd/system
            echo '[Unit]' >sysinit.target
            systemd-analyze verify --man=no --root={root} hartbreak-bridge.service hartbreak@a.service 2>&1",
            files::dist()
        ));
        assert_eq!(faults, "");
    }
}
