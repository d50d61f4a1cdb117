//! `cargo install --git`.

mod outside {
    use std::process::Command;

    use integration::{Process, files, temp_dir};

    #[test]
    fn the_build_names_all_that_a_toolchain_lacks() {
        let empty = temp_dir();
        let sysroot = format!("--sysroot={}", empty.path().display());
        let mut build = Command::new(files::build_script());
        build.current_dir(files::source("vmm")).envs([
            ("CARGO_CFG_TARGET_ARCH", "riscv64"),
            ("HOST", "x86_64-unknown-linux-gnu"),
            ("TARGET", "riscv64gc-unknown-linux-gnu"),
            ("RUSTC", "rustc"),
            (
                "CARGO_TARGET_RISCV64GC_UNKNOWN_NONE_ELF_RUSTFLAGS",
                &sysroot,
            ),
        ]);
        build.env("OUT_DIR", empty.path());
        build.env("CLANG", empty.path().join("clang"));
        let outcome = Process::run(&mut build).failure(&[
            "rustup target add riscv64gc-unknown-none-elf",
            "apt install clang",
        ]);
        let linker = "cargo::warning=no linker for RISC-V is set";
        assert!(outcome.stdout.contains(linker), "{outcome}");
    }

    mod long {
        use integration::{Process, files, outside, temp_dir};

        /// Of the last commit, linked as it would be on the host itself.
        #[test]
        fn an_install_from_a_local_url_does_the_main_job() {
            let root = temp_dir();
            let root = root.path().to_str().unwrap();
            let url = format!("file://{}", files::source(""));
            let mut install = outside::xtask(&["cargo", "--dynamic", "install", "--git", &url]);
            install.args(["--locked", "--profile=dist", "--root", root]);
            install.args(["--target=riscv64gc-unknown-linux-gnu", "hartbreak"]);
            Process::run(&mut install).success();

            let mut host = outside::xtask(&["host", "--no-build", "--user", "--share", root]);
            host.args([
                "--",
                "env",
                &format!("PATH={root}/bin:/usr/bin:/busybox"),
                "sh",
            ]);
            std::fs::set_permissions(root, std::os::unix::fs::PermissionsExt::from_mode(0o755))
                .unwrap();
            let output = crate::do_the_main_job(&mut host);
            assert!(output.contains("linked dynamically"), "{output}");
        }
    }
}
