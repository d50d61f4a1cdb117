//! Builds what the RISC-V binary carries inside it: the built-in guest, and the bridge's programs.

mod bridge;
mod guest;

use std::env;
use std::process::ExitCode;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build");
    if env::var("CARGO_CFG_TARGET_ARCH").as_deref() != Ok("riscv64") {
        return ExitCode::SUCCESS;
    }
    // Only a warning, because a check needs no linker. Cargo shows it if the link then fails.
    if env::var("HOST") != env::var("TARGET") && env::var_os("RUSTC_LINKER").is_none() {
        println!(
            "cargo::warning=no linker for RISC-V is set. Run `apt install gcc-riscv64-linux-gnu \
             libc6-dev-riscv64-cross`, and set \
             CARGO_TARGET_RISCV64GC_UNKNOWN_LINUX_GNU_LINKER=riscv64-linux-gnu-gcc"
        );
    }
    // Both are tried, so that one run names everything that the toolchain lacks.
    let parts = [
        ("the built-in guest", guest::build()),
        ("the bridge", bridge::build()),
    ];
    parts
        .into_iter()
        .fold(ExitCode::SUCCESS, |status, (part, result)| match result {
            Ok(()) => status,
            Err(error) => {
                eprintln!("cannot build {part}: {error}");
                ExitCode::FAILURE
            }
        })
}
