//! What sets the clones of one snapshot apart.

use std::collections::BTreeSet;

use integration::linux::{Guest, Shell};

use crate::Slot;

/// Counts the generation IDs that the guest has acted on.
const RESEEDS: &str = "dmesg | grep -c 'virtual machine fork'; true";

/// Hart 0 hears of a new generation, and hart 1 does all else.
const APART: &str = r#"
    steer() { for irq in /proc/irq/*/$1; do [ -e $irq ] && echo $2 > ${irq%/*}/smp_affinity; done; }
    steer vmgenid 1
    steer ttyS0 2
    echo 2 > /sys/devices/virtual/workqueue/cpumask
    taskset -p 2 $$
"#;

fn twenty_clones_differ() {
    let (guest, slot) = (Guest::new(&[], APART), Slot::new());
    let mut vm = guest.start("", &["--cpus", "2", "--disable-ext", "pmu"]);
    vm.ready();
    slot.put(&mut vm);
    let first_read = |clone| {
        let mut vm = slot.restore(&[]);
        vm.send("read -r id < /proc/sys/kernel/random/uuid; echo $id\n");
        let (_, id) = vm.finish();
        assert_eq!(vm.stderr(), "");
        if clone == 19 {
            assert_eq!(vm.sh(RESEEDS), "1");
        }
        id
    };
    let mut ids = BTreeSet::new();
    for id in (0..20).map(first_read) {
        assert!(ids.insert(id.clone()), "two clones read {id}");
    }
}

mod on_server {
    use std::fs::File;

    use crate::{Slot, idle};

    #[test]
    fn a_device_that_differs_is_named_with_both_values() {
        let slot = Slot::new();
        let [disk, larger] = [("disk", 4096), ("larger", 8192)].map(|(name, bytes)| {
            let path = slot.beside(name);
            File::create(&path).unwrap().set_len(bytes).unwrap();
            path
        });
        slot.put(&mut idle(&["--disk", &disk]));
        let mut vm = slot.restore(&["--disk", &format!("{disk},ro")]);
        vm.wait()
            .failure(&[&disk, "a writable disk there", "a read-only disk here"]);
        let mut vm = slot.restore(&["--disk", &larger]);
        vm.wait().failure(&[&larger, "4096 bytes", "8192 bytes"]);
    }
}

mod counted {
    use integration::{Vm, files, place};

    #[test]
    fn no_other_hart_runs_until_a_new_generation_id_is_handled() {
        let (slot, kernel) = (crate::Slot::new(), files::guest("devices"));
        let aia = if place::profile() == "plain" {
            "aia=no"
        } else {
            "aia=yes"
        };
        let guest = ["--kernel", &kernel, "--cmdline", aia];
        let mut vm = Vm::start(&[&guest[..], &["--cpus", "2", "--disable-ext", "pmu"]].concat());
        vm.send("g");
        vm.wait_for("listening");
        slot.cycle(&mut vm);
        assert_eq!(vm.wait_for("handled"), "handled: true");
        assert_eq!(vm.stderr(), "");
    }

    mod on_server {
        #[test]
        fn twenty_clones_differ_in_their_first_random_bytes() {
            super::super::twenty_clones_differ();
        }
    }

    mod on_plain {
        mod long {
            #[test]
            fn twenty_clones_differ_in_their_first_random_bytes() {
                super::super::super::twenty_clones_differ();
            }
        }

        mod as_root {
            use std::fs;
            use std::process::Command;

            use integration::linux::{
                GUEST_ADDRESS, Guest, HOST_ADDRESS, NET, Network, Shell, TAP, on_host,
            };
            use integration::{Process, Vm, files};

            use crate::Slot;

            const OLD: &str = "52:54:00:00:00:01";
            const NEW: &str = "02:12:34:56:78:9a";

            /// Both ends have to ask for each other's address, over IPv4 and over IPv6.
            #[track_caller]
            fn expect_new_address(vm: &mut Vm) {
                on_host(&format!("ip neigh flush dev {TAP}"));
                vm.sh("ip neigh flush dev eth0; true");
                for (host, guest) in [(HOST_ADDRESS, GUEST_ADDRESS), ("fd00::1", "fd00::2")] {
                    vm.sh(&format!("ping -c 1 -W 60 {host}"));
                    let neighbour = on_host(&format!("ip neigh show {guest}"));
                    assert!(neighbour.contains(NEW), "{neighbour}");
                }
            }

            #[test]
            fn a_clone_uses_the_mac_address_that_it_is_given() {
                let network = Network::enter();
                on_host(&format!("ip addr add fd00::1/64 dev {TAP} nodad"));
                let join = format!(
                    "echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad; {}; ip addr add fd00::2/64 dev eth0",
                    network.join()
                );
                let (guest, slot) = (Guest::new(NET, &join), Slot::new());
                let net = |mac| format!("tap={TAP},mac={mac}");
                let mut vm = guest.start("", &["--net", &net(OLD)]);
                vm.ready();
                slot.put(&mut vm);

                let mut vm = slot.restore(&["--net", &net(NEW)]);
                expect_new_address(&mut vm);

                let (config, leases) = (slot.beside("udhcpd.conf"), slot.beside("leases"));
                let settings = format!(
                    "interface {TAP}\nstart 192.0.2.10\nend 192.0.2.20\nmax_leases 10\n\
                     lease_file {leases}\npidfile {leases}.pid\nstatic_lease {NEW} 192.0.2.77\n"
                );
                fs::write(&config, settings).unwrap();
                let server = ["udhcpd", "-f", &config];
                let _server = Process::spawn(Command::new(files::busybox()).args(server));
                let lease = vm.sh("udhcpc -n -q -t 60 -T 1 -s /bin/busybox 2>&1 | grep lease");
                assert!(lease.contains("192.0.2.77"), "{lease}");

                slot.cycle(&mut vm);
                assert_eq!(vm.sh(super::super::super::RESEEDS), "2");
                expect_new_address(&mut vm);

                vm.sh("cd /sys/bus/virtio/drivers/virtio_net; echo virtio0 > unbind; echo virtio0 > bind");
                assert_eq!(vm.sh("cat /sys/class/net/eth0/address"), NEW);
                vm.sh(&join);
                expect_new_address(&mut vm);
            }
        }
    }
}
