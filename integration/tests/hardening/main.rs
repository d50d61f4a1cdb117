//! The VMM as a security boundary: its sandbox, its limits and its endurance.

#![cfg(target_arch = "riscv64")]

mod sandbox;
