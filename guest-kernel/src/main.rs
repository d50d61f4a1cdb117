//! The built-in guest's image. The kernel is the library; on other targets that is empty.

#![cfg_attr(target_os = "none", no_std, no_main)]

use guest_kernel as _;

#[cfg(not(target_os = "none"))]
fn main() -> std::process::ExitCode {
    eprintln!("This is a RISC-V kernel. Boot it with `cargo xtask host -- hartbreak run`.");
    std::process::ExitCode::FAILURE
}
