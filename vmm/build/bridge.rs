//! Compiles the bridge's BPF programs, and names the object to the VMM in `HARTBREAK_BRIDGE`.

use std::env;
use std::path::Path;
use std::process::Command;

use super::Result;

const SOURCE: &str = "src/kvm/bridge/hooks.bpf.c";

pub fn build() -> Result {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let object = Path::new(&env::var("OUT_DIR")?).join("hooks.bpf.o");
    let status = Command::new(env::var("CLANG").unwrap_or("clang".into()))
        .args([
            "--target=bpfel",
            "-O2",
            "-Wall",
            "-Wextra",
            "-c",
            SOURCE,
            "-o",
        ])
        .arg(&object)
        .status()
        .map_err(|error| {
            format!("it needs clang ({error}). Run `apt install clang`, or name one in CLANG.")
        })?;
    if !status.success() {
        return Err(format!("clang failed ({status}); it must support the BPF target").into());
    }
    println!("cargo::rustc-env=HARTBREAK_BRIDGE={}", object.display());
    Ok(())
}
