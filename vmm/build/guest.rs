//! Builds the built-in guest, and names its ELF file to the VMM in `HARTBREAK_GUEST`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

const TARGET: &str = "riscv64gc-unknown-none-elf";

use super::Result;

pub fn build() -> Result {
    for input in ["guest-kernel", "vsbi/src/abi", "Cargo.toml", ".cargo"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    require_target()?;

    // OUT_DIR is PROFILE/build/PACKAGE/out. Beside PROFILE, one build serves every profile.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let profiles = out_dir.ancestors().nth(4).unwrap_or(&out_dir);
    let mut elf = compile(&profiles.join("built-in-guest"))?;
    name_functions(&mut elf)?;

    let path = out_dir.join("guest.elf");
    fs::write(&path, elf)?;
    println!("cargo::rustc-env=HARTBREAK_GUEST={}", path.display());
    Ok(())
}

fn require_target() -> Result {
    // A private sysroot arrives among the target's flags.
    let flags = env::var("CARGO_TARGET_RISCV64GC_UNKNOWN_NONE_ELF_RUSTFLAGS").unwrap_or_default();
    let libraries = Command::new(env::var("RUSTC")?)
        .args(["--print=target-libdir", "--target", TARGET])
        .args(flags.split_whitespace())
        .output()?;
    if Path::new(String::from_utf8(libraries.stdout)?.trim()).is_dir() {
        return Ok(());
    }
    Err(format!(
        "this Rust toolchain lacks its target. Run `rustup target add {TARGET}`, \
         or build with `cargo xtask dist`, which sets the target up."
    )
    .into())
}

fn compile(target_dir: &Path) -> Result<Vec<u8>> {
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package=guest-kernel", "--profile=guest"])
        .args(["--target", TARGET, "--target-dir"])
        .arg(target_dir)
        // These describe the VMM's build, and would replace the guest's flags or lint it instead.
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(format!("cargo failed ({status}); its messages are above").into());
    }
    let linked = target_dir.join(TARGET).join("guest/guest-kernel");
    Ok(fs::read(linked)?)
}

/// Fills the `.names` section, which `guest-kernel/src/debug/names.rs` reads and describes.
fn name_functions(elf: &mut [u8]) -> Result {
    let file = object::File::parse(&*elf)?;
    let mut table = Vec::new();
    for symbol in file.symbols() {
        if symbol.kind() != SymbolKind::Text || symbol.size() == 0 {
            continue;
        }
        let name = format!("{:#}", rustc_demangle::demangle(symbol.name()?));
        let name = name.replace("guest_kernel::", "");
        let name = &name[..name.floor_char_boundary(96)];
        table.extend(u32::try_from(symbol.address())?.to_le_bytes());
        table.extend(u32::try_from(symbol.size())?.to_le_bytes());
        table.push(u8::try_from(name.len())?);
        table.extend(name.as_bytes());
    }

    let section = file.section_by_name(".names");
    let (start, room) = section
        .and_then(|section| section.file_range())
        .ok_or("it has no .names section")?;
    if table.len() > usize::try_from(room)? {
        let need = table.len();
        return Err(format!("enlarge .names in guest-kernel/kernel.ld to {need} bytes").into());
    }
    elf[usize::try_from(start)?..][..table.len()].copy_from_slice(&table);
    Ok(())
}
