//! The file, and what users and hosts can do to it.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use integration::linux::on_host;
use integration::{Vm, eventually, files, json, place, run};

use crate::{Slot, expect_events, idle};

/// A field of `/proc/PID/status`, in KiB.
fn kibibytes(vm: &Vm, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", vm.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[test]
fn a_guest_that_may_use_kvms_pmu_is_refused() {
    let (slot, kernel) = (Slot::new(), files::guest("snapshot-fixture"));
    let mut vm = Vm::start(&["--kernel", &kernel]);
    vm.wait_for("?");
    let outcome = vm.cli(&["snapshot", &slot.path()]);
    if place::profile() == "plain" {
        // KVM has no PMU to offer here.
        outcome.success();
    } else {
        let refusal = outcome.failure(&["bridge install"]);
        assert!(!refusal.stderr.contains("--disable-ext"), "{refusal}");
        assert_eq!(fs::read_dir(slot.beside("")).unwrap().count(), 0);
        slot.put(&mut Vm::start(&[
            "--kernel",
            &kernel,
            "--disable-ext",
            "pmu",
        ]));
    }
    vm.send("x");
    vm.wait().success();
}

mod on_server {
    use super::*;

    #[test]
    fn a_snapshot_is_private_sparse_and_never_replaces_a_file_unasked() {
        let (slot, mut vm) = (Slot::new(), idle(&["--memory", "8G"]));
        let page_tables = kibibytes(&vm, "VmPTE");
        vm.cli(&["snapshot", &slot.path()]).success();
        // Reading every page would take 16 MiB of them.
        assert!(kibibytes(&vm, "VmPTE") < page_tables + 1024);
        let file = fs::metadata(slot.path()).unwrap();
        assert_eq!(file.mode() & 0o777, 0o600);
        assert!(file.len() > 8 << 30 && file.blocks() * 512 < 8 << 20);

        for command in ["snapshot", "dump"] {
            vm.cli(&[command, &slot.path()])
                .failure(&["exists", "--force"]);
        }
        assert_eq!(fs::metadata(slot.path()).unwrap().ino(), file.ino());
        expect_events(&mut vm);
    }

    #[test]
    fn restoring_maps_the_file_and_leaves_it_as_it_was() {
        let slot = Slot::new();
        slot.put(&mut idle(&["--memory", "16M"]));
        let before = fs::read(slot.path()).unwrap();
        let mut vms = [slot.restore(&[]), slot.restore(&["--verify"])];
        for vm in &mut vms {
            expect_events(vm);
            let maps = fs::read_to_string(format!("/proc/{}/maps", vm.id())).unwrap();
            assert!(maps.contains(&slot.path()));
        }
        run(&["--restore", &slot.path(), "--serial", &slot.path()]).failure(&["damaged"]);
        assert!(fs::read(slot.path()).unwrap() == before);
    }

    /// A hart that makes standard calls has a signal mask of its own, and the writer causes a signal.
    mod bridged {
        #[test]
        fn a_restored_guest_outlives_its_file() {
            super::a_restored_guest_outlives_its_file();
        }
    }

    #[test]
    fn a_restored_guest_outlives_its_file() {
        let slot = Slot::new();
        slot.put(&mut idle(&[]));
        for harm in ["rm vm.snap", ": > vm.snap", "echo other 1<> vm.snap"] {
            let mut vm = slot.restore(&["--verify"]);
            expect_events(&mut vm);
            on_host(&format!("cd {}; {harm}", slot.beside("")));
            expect_events(&mut vm);
            slot.put(&mut vm);
        }
        // With a writer there already, nothing can be mapped safely.
        let writer = File::options().write(true).open(slot.path()).unwrap();
        let mut vm = slot.restore(&[]);
        expect_events(&mut vm);
        writer.set_len(0).unwrap();
        expect_events(&mut vm);
    }

    #[test]
    fn damage_is_refused_by_name() {
        let slot = Slot::new();
        slot.put(&mut idle(&["--memory", "16M"]));
        let good = fs::read(slot.path()).unwrap();
        let refused = |bytes: &[u8], args: &[&str], words: &[&str]| {
            fs::write(slot.path(), bytes).unwrap();
            let outcome = slot
                .restore(args)
                .wait()
                .failure(&["vm.snap"])
                .failure(words);
            assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(1), ""));
        };
        let flipped = |at: usize| {
            let mut bytes = good.clone();
            bytes[at] ^= 2;
            bytes
        };
        refused(
            &good[..good.len() / 2],
            &[],
            &["damaged", "bytes instead of"],
        );
        refused(&flipped(good.len() - 100), &[], &["state", "checksum"]);
        refused(&flipped(0x20_1100), &["--verify"], &["memory", "checksum"]);
        refused(&flipped(16), &[], &["version 3"]);
        refused(&fs::read(files::built_in_guest()).unwrap(), &[], &["ELF"]);
    }

    #[test]
    fn a_disk_is_found_again_and_refused_once_it_has_changed() {
        let slot = Slot::new();
        let (disk, copy) = (slot.beside("disk"), slot.beside("copy"));
        File::create(&disk).unwrap().set_len(1 << 20).unwrap();
        let mut vm = idle(&["--disk", &disk]);
        let saved = vm.cli(&["snapshot", &slot.path()]).success();
        assert!(saved.stdout.contains("stays paused"));
        assert_eq!(vm.qmp().call("query-status", json!({}))["status"], "paused");
        drop(vm);
        on_host(&format!("cp -p {disk} {copy}"));
        expect_events(&mut slot.restore(&[]));

        let file = File::options().write(true).open(&disk).unwrap();
        file.write_all_at(b"x", 900_000).unwrap();
        slot.restore(&[]).wait().failure(&[&disk, "has changed"]);
        fs::remove_file(&disk).unwrap();
        slot.restore(&[]).wait().failure(&[&disk, "--disk"]);
        expect_events(&mut slot.restore(&["--disk", &copy]));
    }

    #[test]
    fn the_vm_writes_only_to_an_empty_file_that_it_is_passed() {
        let (slot, mut vm) = (Slot::new(), idle(&[]));
        let mut qmp = vm.qmp();
        fs::write(slot.path(), "precious").unwrap();
        let file = File::options().write(true).open(slot.path()).unwrap();
        qmp.call_with_fd("getfd", json!({"fdname": "f"}), &file)
            .unwrap();
        let error = qmp.try_call("save-snapshot", json!({"fdname": "f"}));
        assert!(error.unwrap_err().desc.contains("empty regular file"));
        let by_path = json!({"paging": false, "protocol": format!("file:{}", slot.path())});
        let error = qmp.try_call("dump-guest-memory", by_path);
        assert!(error.unwrap_err().desc.contains("getfd"));
        assert_eq!(fs::read(slot.path()).unwrap(), b"precious");
        expect_events(&mut vm);
    }
}

mod on_plain {
    use super::*;

    /// A snapshot's state is changed to that of a richer host's, and sealed again.
    #[test]
    fn an_unfit_host_is_refused_by_name() {
        let slot = Slot::new();
        slot.put(&mut idle(&["--memory", "16M"]));
        let good = fs::read(slot.path()).unwrap();
        let (front, state) = good.split_at(4096 + (16 << 20));
        let state: integration::Value = serde_json::from_slice(state).unwrap();
        let vector_length = json!({0x8030_0000_0900_0004_u64.to_string(): [16]});
        for (place, value, word) in [
            ("/vm/processor/isa", json!(["i", "v"]), "extensions v"),
            ("/vm/processor/timebase", json!(24_000_000), "24000000 Hz"),
            ("/vm/harts/0/registers", vector_length, "vector registers"),
        ] {
            let mut state = state.clone();
            *state.pointer_mut(place).unwrap() = value;
            let state = state.to_string().into_bytes();
            let words = [state.len() as u64, twox_hash::XxHash64::oneshot(0, &state)];
            let mut bytes = [front, &state].concat();
            bytes[32..48].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
            fs::write(slot.path(), bytes).unwrap();
            slot.restore(&[]).wait().failure(&["unfit", word]);
        }
    }

    mod as_root {
        use integration::linux::{Network, Scratch, TAP};
        use integration::{Process, hartbreak};

        use super::*;

        #[test]
        fn a_network_device_comes_back_on_its_tap() {
            let _network = Network::enter();
            let (slot, mut vm) = (Slot::new(), idle(&["--net", &format!("tap={TAP}")]));
            slot.cycle(&mut vm);
            expect_events(&mut vm);
            assert!(on_host(&format!("ip link show {TAP}")).contains("LOWER_UP"));
        }

        #[test]
        fn a_full_disk_leaves_the_earlier_file_whole() {
            let (disk, mut vm) = (Scratch::new(8), idle(&[]));
            let path = disk.path("file");
            fs::write(&path, "earlier").unwrap();
            on_host(&format!("cat /dev/zero > {} || true", disk.path("filler")));
            for command in ["snapshot", "dump"] {
                vm.cli(&[command, &path, "--force"]).failure(&["no space"]);
                assert_eq!(fs::read(&path).unwrap(), b"earlier");
                expect_events(&mut vm);
            }
        }

        /// A frozen file system holds the writer for as long as the test likes.
        #[test]
        fn a_slow_write_shows_progress_and_stalls_nobody() {
            let (disk, mut vm) = (Scratch::new(8), idle(&[]));
            let files = ["first", "second"].map(|name| File::create(disk.path(name)).unwrap());
            let freeze = |how| on_host(&format!("fsfreeze --{how} {}", disk.path("")));
            let mut other = vm.qmp();
            let begin = |vm: &mut Vm, file| {
                freeze("freeze");
                let mut qmp = vm.qmp();
                qmp.call_with_fd("getfd", json!({"fdname": "f"}), file)
                    .unwrap();
                qmp.send(r#"{"execute": "save-snapshot", "arguments": {"fdname": "f"}}"#);
                assert!(qmp.event("WRITE_PROGRESS")["data"]["total"].is_u64());
                qmp
            };

            let client = begin(&mut vm, &files[0]);
            assert_eq!(other.call("query-status", json!({}))["status"], "paused");
            for command in ["cont", "system_reset"] {
                let error = other.try_call(command, json!({})).unwrap_err();
                assert!(error.desc.contains("being written"));
            }
            let unknown = other.try_call("no-such", json!({})).unwrap_err();
            assert_eq!(unknown.class, "CommandNotFound");
            // A good one would keep the VM paused.
            other.try_call("stop", json!({"bad": 1})).unwrap_err();
            drop(client);
            freeze("unfreeze");
            other.event("RESUME");
            expect_events(&mut vm);

            let mut client = begin(&mut vm, &files[1]);
            other.call("quit", json!({}));
            assert!(client.result().unwrap_err().desc.contains("ended"));
            freeze("unfreeze");
            vm.wait().success();
        }

        #[test]
        fn killing_the_client_or_the_vm_leaves_the_earlier_file_whole() {
            let (slot, mut vm) = (Slot::new(), idle(&[]));
            fs::write(slot.path(), "earlier").unwrap();
            let socket = vm.socket();
            // Stopped, the VM keeps its client waiting with the new file open.
            vm.signal(libc::SIGSTOP);
            for kill_client in [true, false] {
                let args = ["snapshot", &slot.path(), "--force", "--qmp", &socket];
                let mut client = Process::spawn(&mut hartbreak(&args));
                eventually("the file is open", || {
                    let open = fs::read_dir(format!("/proc/{}/fd", client.id())).unwrap();
                    let mut paths = open.flatten().flat_map(|fd| fs::read_link(fd.path()));
                    paths.any(|path| path.starts_with(slot.beside("")))
                });
                if kill_client { &mut client } else { &mut vm }.signal(libc::SIGKILL);
                assert!(!client.wait().status.success());
                assert_eq!(fs::read(slot.path()).unwrap(), b"earlier");
                assert_eq!(fs::read_dir(slot.beside("")).unwrap().count(), 1);
            }
        }
    }
}
