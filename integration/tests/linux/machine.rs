//! What the guest is told of the machine, and the user of the host.

use std::fs::{self, File};
use std::io::{self, Read};
use std::process::Command;

use integration::{Process, files, hartbreak, place, run, temp_dir};

/// The device tree as source, which dtc must produce without a warning.
fn tree(args: &[&str]) -> String {
    let dir = temp_dir();
    let dtb = dir.path().join("dtb").display().to_string();
    run(&[&["--dump-dtb", &dtb], args].concat()).success();
    let dtc = Process::run(Command::new("dtc").args(["-I", "dtb", "-O", "dts", &dtb])).success();
    assert_eq!(dtc.stderr, "");
    dtc.stdout
}

/// Whether `hartbreak check` finds a feature. A lack must come with its cost and its cure.
fn host_has(feature: &str) -> bool {
    let report = Process::run(&mut hartbreak(&["check"])).success().stdout;
    let mut lines = report.lines().skip_while(|line| !line.starts_with(feature));
    let has = lines.next().unwrap().split_whitespace().nth(1) == Some("yes");
    assert!(
        has || lines.next().is_some_and(|cure| cure.starts_with("  ")),
        "{report}"
    );
    has
}

#[test]
fn the_tree_is_clean_and_agrees_with_check_and_the_profile() {
    let (busybox, disk) = (files::busybox(), format!("{},ro", files::guest("tiny")));
    let source = tree(&[
        "--cpus",
        "3",
        "--initrd",
        &busybox,
        "--disk",
        &disk,
        "--cmdline",
        "a=\"b c\"",
    ]);
    assert_eq!(
        (
            source.matches("cpu@").count(),
            source.matches("virtio@").count()
        ),
        (3, 2)
    );
    assert!(
        source.contains(r#"bootargs = "a=\"b c\"";"#) && !source.contains("\"h\""),
        "{source}"
    );
    assert!(host_has("KVM"));
    for (feature, word) in [("AIA", "riscv,aplic"), ("Sstc", "_sstc")] {
        assert_eq!(host_has(feature), source.contains(word), "{feature}");
        match place::profile().as_str() {
            "native" => {}
            profile => assert_eq!(source.contains(word), profile != "plain", "{feature}"),
        }
    }
    assert_ne!(
        source.contains("riscv,aplic"),
        source.contains("riscv,plic0")
    );
}

#[test]
fn an_extension_is_hidden_or_the_refusal_says_why() {
    assert!(!tree(&["--disable-ext", "Zicboz"]).contains("cboz"));
    run(&["--disable-ext", "m"]).failure(&["KVM cannot"]);
    run(&["--disable-ext", "nonesuch"]).failure(&["nonesuch", "unknown"]);
    let mut vm = crate::keyed(&["--disable-ext", "sse,pmu", "--cmdline", "sse=no"]);
    vm.cli(&["inject", "local-software"]).failure(&["sse"]);
}

mod on_server {
    use super::*;

    #[test]
    fn debians_kernel_is_refused_when_truncated_or_short_of_memory() {
        let dir = temp_dir();
        let cut = dir.path().join("Image").display().to_string();
        io::copy(
            &mut File::open(files::linux()).unwrap().take(1 << 20),
            &mut File::create(&cut).unwrap(),
        )
        .unwrap();
        let whole = fs::metadata(files::linux()).unwrap().len();
        run(&["--kernel", &cut]).failure(&["truncated", &format!("of {whole}")]);
        run(&["--kernel", &files::linux(), "--memory", "16M"])
            .failure(&["too little memory", "--memory"]);
    }

    mod long {
        #[test]
        fn a_vm_has_as_many_harts_as_kvm_allows() {
            let most = super::run(&["--cpus", "99999"]).failure(&["KVM"]).stderr;
            let most = most
                .split(|c: char| !c.is_ascii_digit())
                .find(|n| !n.is_empty() && *n != "99999")
                .unwrap();
            assert_eq!(
                super::tree(&["--cpus", most])
                    .matches("cpu@")
                    .count()
                    .to_string(),
                most
            );
            super::run(&["--cpus", most, "--kernel", &super::files::guest("tiny")]).success();
        }
    }
}
