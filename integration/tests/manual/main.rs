//! The README and `docs/`: their examples work, their links lead somewhere, and they leave nothing out.
#![cfg(target_arch = "riscv64")]

mod examples;
mod page;
mod reference;
