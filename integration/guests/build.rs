//! Links the guests at the address where kernels are loaded.

fn main() {
    println!("cargo::rerun-if-changed=link.ld");
    println!(
        "cargo::rustc-link-arg-bins=-T{}/link.ld",
        env!("CARGO_MANIFEST_DIR")
    );
    // kvmtool loads no ELF files.
    println!("cargo::rustc-link-arg-bin=tiny=--oformat=binary");
}
