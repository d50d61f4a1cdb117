use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use vsbi::abi::sse::STANDARD_EVENTS;
use vsbi::sse::{Host, Lock, Sse};

use super::*;
use crate::arch::layout::RAM_BASE;
use crate::config::{DeviceConfig, VmConfig};
use crate::devices::tests::Board;
use crate::memory::pages::{PAGE, Pages};
use crate::sys::index;

fn quietly(_: u64, _: u64) -> io::Result<()> {
    Ok(())
}

/// The `snapshot-fixture` guest, waiting in its handler. Every release must open this very file.
fn version_1() -> File {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let packed = &include_bytes!("../../tests/snapshots/version-1.snap.gz")[..];
        let mut bytes = Vec::new();
        io::copy(&mut flate2::read::GzDecoder::new(packed), &mut bytes).unwrap();
        bytes
    });
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&BYTES).unwrap();
    file
}

fn state() -> State {
    Snapshot::read(version_1()).unwrap().state
}

/// That file, with one value of its JSON replaced and its checksum made right.
fn altered(place: &str, value: Value) -> Result<Snapshot, Error> {
    let (file, memory) = (version_1(), state().config.memory);
    let mut text = vec![0; index(file.metadata()?.len() - RAM_OFFSET - memory)];
    file.read_exact_at(&mut text, RAM_OFFSET + memory)?;
    let mut contents: Value = serde_json::from_slice(&text).unwrap();
    *contents.pointer_mut(place).unwrap() = value;
    file.set_len(RAM_OFFSET + memory)?;
    super::file::seal(&file, memory, contents.to_string().as_bytes())?;
    Snapshot::read(file)
}

fn ram(bytes: usize) -> Pages {
    Pages {
        memory: GuestMemoryMmap::from_ranges(&[(GuestAddress(RAM_BASE), bytes)]).unwrap(),
        backing: None,
    }
}

/// As `run --restore` makes it, with these disks and network devices.
fn given(disks: &[&str], nets: &[&str]) -> VmConfig {
    let devices = DeviceConfig {
        disk: disks.iter().map(|disk| disk.parse().unwrap()).collect(),
        net: nets.iter().map(|net| net.parse().unwrap()).collect(),
        serial: None,
    };
    VmConfig {
        kernel: None,
        kernel_unknown: false,
        initrd: None,
        cmdline: String::new(),
        cpus: std::num::NonZeroUsize::MIN,
        memory: 256 << 20,
        devices,
        on_reset: crate::config::OnReset::Reboot,
        disable_ext: Vec::new(),
        sse_events: Vec::new(),
        nmi_event: vsbi::abi::sse::EventId::LOCAL_SOFTWARE,
        trace: None,
        restore: Some("file".into()),
        verify: false,
        qmp: None,
        gdb: None,
        paused: false,
        sandbox: true,
    }
}

#[test]
fn the_stored_snapshot_of_version_1_opens_and_fits_the_devices() {
    let snapshot = Snapshot::read(version_1()).unwrap();
    snapshot.verify(&mut quietly).unwrap();
    assert_eq!(snapshot.state.config.memory, 3 << 20);
    let mut state = snapshot.state;
    state.harts.push(state.harts[0].clone());
    assert!(state.check().is_err());

    // The board has two harts, and the file one.
    let board = Board::new(DeviceConfig::default(), 3 << 20, true).unwrap();
    let error = board.devices.restore(&state.devices).unwrap_err();
    let expected = "the PLIC does not fit the snapshot: its number of harts is 1 there, and 2 here";
    assert_eq!(error.to_string(), expected);
}

#[test]
fn a_state_with_impossible_sizes_is_refused() {
    let disk = json!({"path": "/d", "read_only": true, "stamp": {"bytes": 1, "head_checksum": 0}});
    let extent = |start: u64, end: u64| json!({"start": start, "end": end});
    for (place, value, word) in [
        ("/vm/shape/cpus", json!(0), "malformed"),
        ("/vm/shape/cpus", json!(2), "harts"),
        ("/vm/shape/memory", json!(u64::MAX), "memory"),
        ("/vm/shape/memory", json!(4096), "memory"),
        ("/vm/shape/disks", json!(vec![disk; 28]), "options"),
        (
            "/vm/shape/nets",
            json!([{"tap": "", "mac": vec![2; 6]}]),
            "options",
        ),
        ("/vm/shape/sse_events", json!(vec![1; 5000]), "options"),
        (
            "/vm/processor/imsic_ids",
            json!(255),
            "interrupt controller",
        ),
        ("/vm/harts/0/pmu/counters", json!([]), "malformed"),
        ("/extents", json!([extent(0, 4 << 20)]), "map of memory"),
        ("/extents", json!([extent(8192, 4096)]), "map of memory"),
        ("/extents", json!([extent(1, 4096)]), "map of memory"),
        (
            "/extents",
            json!([extent(0, 8192), extent(4096, 12288)]),
            "map of memory",
        ),
    ] {
        let error = altered(place, value).err().unwrap().to_string();
        assert!(error.contains(word), "{place}: {error}");
    }
}

#[test]
fn other_files_are_told_apart() {
    for (start, word) in [
        (&b""[..], "empty"),
        (b"\x1f\x8b\x08", "decompressed"),
        (b"HARTBREAKSNAP\n\0", "as text"),
        (&[0; 8192], "never finished"),
    ] {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(start).unwrap();
        assert!(
            Snapshot::read(file)
                .err()
                .unwrap()
                .to_string()
                .contains(word)
        );
    }
    let folder = Snapshot::open(&std::env::temp_dir()).err().unwrap();
    assert!(folder.to_string().contains("regular file"));
}

#[test]
fn a_host_must_have_what_the_guest_was_told_of() {
    let saved = Processor {
        isa: vec!["i".into(), "zicbom".into()],
        mmu_type: "riscv,sv48".into(),
        timebase: 1000,
        cache_blocks: [Some(64), None, None],
        imsic_ids: Some(255),
    };
    let check = |change: fn(&mut Processor)| {
        let mut host = saved.clone();
        change(&mut host);
        saved.check_fit(&host).err().map(|error| error.to_string())
    };
    assert_eq!(check(|host| host.isa.push("v".into())), None);
    assert_eq!(check(|host| host.mmu_type = "riscv,sv57".into()), None);
    assert_eq!(check(|host| host.cache_blocks[1] = Some(32)), None);
    assert!(
        check(|host| host.isa.truncate(1))
            .unwrap()
            .contains("zicbom")
    );
    assert!(
        check(|host| host.mmu_type = "riscv,sv39".into())
            .unwrap()
            .contains("sv39")
    );
    assert!(check(|host| host.timebase = 7).unwrap().contains("7 Hz"));
    assert!(
        check(|host| host.cache_blocks[0] = Some(32))
            .unwrap()
            .contains("cache")
    );
    assert!(check(|host| host.imsic_ids = None).unwrap().contains("AIA"));
}

#[test]
fn given_devices_replace_the_saved_ones_and_keep_what_the_guest_knows() {
    let disk =
        json!({"path": "/dev/null", "read_only": true, "stamp": {"bytes": 1, "head_checksum": 0}});
    let mut config = altered("/vm/shape/disks", json!([disk]))
        .unwrap()
        .state
        .config;
    config.nets = serde_json::from_value(json!([{"tap": "old", "mac": vec![2; 6]}])).unwrap();
    let refusal = |disks| config.complete(&given(disks, &[])).unwrap_err().to_string();
    assert!(refusal(&[]).contains("--disk"));
    assert!(refusal(&["a", "b"]).contains("1 disks, and 2"));

    let made = config.complete(&given(&["a"], &["tap=new"])).unwrap();
    let DeviceConfig { disk, net, .. } = made.devices;
    assert!(disk[0].read_only && made.kernel_unknown);
    assert_eq!((&*net[0].tap, net[0].mac), ("new", Some([2; 6])));
}

#[test]
fn untouched_pages_are_not_read_and_an_error_from_the_progress_ends_the_work() {
    let (ram, file) = (ram(1 << 30), tempfile::tempfile().unwrap());
    ram.memory
        .write_obj(1_u8, GuestAddress(RAM_BASE + (500 << 20)))
        .unwrap();
    let mut total = 0;
    let written = write(&file, state(), &ram, &mut |_, all| {
        total = all;
        Err(io::Error::other("enough"))
    });
    assert_eq!(written.unwrap_err().to_string(), "enough");
    // The host may back the byte with a huge page.
    assert!((4096..=2 << 20).contains(&total));
    assert!(file.metadata().unwrap().blocks() < 2048);
    assert!(Snapshot::read(file).is_err());
}

struct Alone;

impl Host for Alone {
    type Lock<T> = Cell<T>;

    fn kick(&self, _: usize) {}
}

struct Cell<T>(std::cell::RefCell<T>);

impl<T> Lock<T> for Cell<T> {
    fn new(value: T) -> Self {
        Self(value.into())
    }

    fn lock(&self) -> impl std::ops::DerefMut<Target = T> {
        self.0.borrow_mut()
    }
}

#[test]
fn events_that_break_the_models_rules_are_refused_and_change_nothing() {
    let sse = Sse::new(Alone, 1, &STANDARD_EVENTS);
    sse.restore(&state().sse).unwrap();
    for (place, value, word) in [
        ("/harts", json!([]), "other harts"),
        ("/globals", json!([]), "other events"),
        ("/globals/0/id", json!(7), "other events"),
        ("/globals/0/hart", json!(1), "wrong hart"),
        ("/globals/0/state", json!(4), "no known state"),
        ("/globals/0/state", json!(3), "contradicts"),
        ("/globals/0/running_on", json!(0), "contradicts"),
        ("/globals/0/pending", json!("host"), "counts"),
        ("/globals/0/counts/merged", json!(u64::MAX), "counts"),
        ("/harts/0/events/3/running_on", json!(9), "wrong hart"),
        ("/harts/0/events/3/entry_pc", json!(1), "attribute"),
        (
            "/harts/0/events/3/interrupted/flags",
            json!(64),
            "attribute",
        ),
    ] {
        let saved = altered(&format!("/vm/sse{place}"), value)
            .unwrap()
            .state
            .sse;
        let error = sse.restore(&saved).unwrap_err();
        assert!(error.0.contains(word), "{place}: {error}");
        assert_eq!(sse.save(), state().sse);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_written_comes_back(
        bytes in prop::collection::vec((0..3_usize << 20, 0..3_u8), 0..300),
        flip in 0..3_usize << 20,
    ) {
        let (ram, mut expected) = (ram(3 << 20), vec![0; 3 << 20]);
        for (at, byte) in bytes {
            expected[at] = byte;
            ram.memory.write_obj(byte, GuestAddress(RAM_BASE + at as u64)).unwrap();
        }
        let file = tempfile::tempfile().unwrap();
        let stored = write(&file, state(), &ram, &mut quietly).unwrap();
        let used = expected.chunks(PAGE).filter(|page| **page != [0; PAGE]);
        prop_assert_eq!(index(stored), used.count() * PAGE);

        let snapshot = Snapshot::read(file).unwrap();
        prop_assert_eq!(&snapshot.state, &state());
        let mut found = vec![0; 3 << 20];
        for extent in &snapshot.extents {
            let part = &mut found[index(extent.start)..index(extent.end)];
            snapshot.file.read_exact_at(part, RAM_OFFSET + extent.start).unwrap();
        }
        prop_assert!(found == expected);

        snapshot.verify(&mut quietly).unwrap();
        snapshot.file.write_all_at(&[!expected[flip]], RAM_OFFSET + flip as u64).unwrap();
        prop_assert!(snapshot.verify(&mut quietly).is_err());
    }

    #[test]
    fn any_change_to_the_header_or_the_state_is_noticed(at in 0..48_u64, later in 0..2000_u64) {
        for at in [at, RAM_OFFSET + (3 << 20) + later] {
            let (file, mut byte) = (version_1(), [0]);
            file.read_exact_at(&mut byte, at).unwrap();
            file.write_all_at(&[byte[0] ^ 1], at).unwrap();
            prop_assert!(Snapshot::read(file).is_err());
        }
    }
}
