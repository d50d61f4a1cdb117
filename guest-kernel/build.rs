//! Links the kernel by its own script.

fn main() {
    println!("cargo::rerun-if-changed=kernel.ld");
    println!("cargo::rustc-check-cfg=cfg(misuse)");
    if std::env::var("CARGO_CFG_TARGET_OS").as_deref() == Ok("none") {
        let folder = env!("CARGO_MANIFEST_DIR");
        println!("cargo::rustc-link-arg-bins=-T{folder}/kernel.ld");
        println!("cargo::rustc-link-arg-bins=--discard-locals");
    }
}
