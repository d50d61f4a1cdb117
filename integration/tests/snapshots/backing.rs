//! A restored VM whose snapshot file is changed under it.

mod on_server {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;

    use integration::{Vm, files};

    use crate::Slot;

    /// Saves the guest that obeys keys, after it has been sent some.
    fn saved(args: &[&str], keys: &str) -> Slot {
        let (slot, kernel) = (Slot::new(), files::guest("devices"));
        let guest = [
            "--kernel",
            &kernel,
            "--memory",
            "18M",
            "--disable-ext",
            "pmu",
        ];
        let mut vm = Vm::start(&[&guest, args].concat());
        vm.send(keys);
        answers(&mut vm);
        slot.put(&mut vm);
        slot
    }

    #[track_caller]
    fn answers(vm: &mut integration::Process) {
        vm.send("ealive\n.");
        vm.wait_for("alive");
    }

    /// Replaces the guest's code with code that prints BEL, wherever a hart is in it.
    fn overwrite(slot: &Slot) {
        // c.nop; and at the end: c.li a0, 1; c.slli a0, 28; c.li a1, 7; c.sw a1, 0(a0)
        let mut page = [1_u16; 2048];
        page[2044..].copy_from_slice(&[0x4505, 0x0572, 0x459d, 0xc10c]);
        let code = page.map(u16::to_le_bytes).as_flattened().repeat(64);
        let file = File::options().write(true).open(slot.path()).unwrap();
        file.write_all_at(&code, 4096 + (2 << 20)).unwrap();
    }

    #[test]
    fn memory_that_a_writer_has_changed_is_refused() {
        let slot = saved(&[], "");
        let _writer = File::options().write(true).open(slot.path()).unwrap();
        overwrite(&slot);
        let mut vm = slot.restore(&[]);
        integration::eventually("the VM ends", || {
            assert!(!vm.stdout().contains('\x07'), "it ran on changed memory");
            !vm.is_running()
        });
        vm.wait().failure(&["vm.snap", "memory", "checksum"]);
    }

    mod as_root {
        use std::os::unix::fs::MetadataExt;
        use std::os::unix::process::CommandExt;

        use integration::linux::on_host;
        use integration::{Process, hartbreak};

        use super::*;

        #[test]
        fn a_guest_outlives_a_file_that_is_not_ours() {
            let slot = saved(&[], "");
            on_host(&format!("chmod -R a+rX {}", slot.beside("")));
            let mut run = hartbreak(&["run", "--restore", &slot.path()]);
            run.uid(65534).gid(fs::metadata("/dev/kvm").unwrap().gid());
            let mut vm = Process::spawn(&mut run);
            answers(&mut vm);
            overwrite(&slot);
            fs::write(slot.path(), "").unwrap();
            answers(&mut vm);
        }

        mod alone {
            use integration::eventually;
            use integration::linux::Scratch;
            use integration::threads::{self, stop};

            use super::*;

            fn break_leases_after(seconds: u32) {
                fs::write("/proc/sys/fs/lease-break-time", seconds.to_string()).unwrap();
            }

            #[track_caller]
            fn expect_loss(mut vm: Vm) {
                vm.signal(libc::SIGCONT);
                eventually("the VM ends", || {
                    assert!(!vm.stdout().contains('\x07'), "it ran on changed memory");
                    !vm.is_running()
                });
                let outcome = vm.wait().failure(&["vm.snap", "memory is lost"]);
                assert!(!outcome.stdout.contains('\x07'), "it ran on changed memory");
                assert_eq!(outcome.status.code(), Some(1));
            }

            /// One test, as all of its parts need a host of their own.
            #[test]
            fn a_stopped_vm_never_goes_on_with_changed_memory() {
                // A stop that ends in time loses nothing.
                break_leases_after(1000);
                let slot = saved(&["--cpus", "2"], "");
                let good = fs::read(slot.path()).unwrap();
                let stopped = || {
                    fs::write(slot.path(), &good).unwrap();
                    let mut vm = slot.restore(&[]);
                    answers(&mut vm);
                    stop(&mut vm);
                    vm
                };
                let mut vm = stopped();
                std::thread::scope(|scope| {
                    scope.spawn(|| overwrite(&slot));
                    eventually("the writer waits", || {
                        let locks = fs::read_to_string("/proc/locks").unwrap();
                        locks.contains("BREAKING")
                    });
                    vm.signal(libc::SIGCONT);
                });
                answers(&mut vm);
                drop(vm);

                break_leases_after(1);
                let vm = stopped();
                overwrite(&slot);
                expect_loss(vm);

                let vm = stopped();
                fs::write(slot.path(), "").unwrap();
                expect_loss(vm);

                // A write that the disk holds up until the file is another one, or is empty.
                let scratch = Scratch::new(8);
                let disk = scratch.path("disk");
                on_host(&format!("truncate -s 1M {disk}"));
                for length in [20 << 20, 0] {
                    let slot = saved(&["--disk", &disk], "Wd");
                    let mut vm = slot.restore(&[]);
                    answers(&mut vm);
                    scratch.freeze();
                    vm.send("W");
                    threads::wait_for(&vm, "disk", 'D');
                    vm.signal(libc::SIGSTOP);
                    threads::wait_for(&vm, "hartbreak", 'T');
                    fs::write(slot.path(), vec![b'x'; length]).unwrap();
                    scratch.thaw();
                    stop(&mut vm);
                    expect_loss(vm);
                    assert!(!fs::read(&disk).unwrap().contains(&b'x'));
                }
            }
        }
    }
}
