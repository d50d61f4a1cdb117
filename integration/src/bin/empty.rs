//! A program that does nothing, whose cost the launch benchmark subtracts.

// Rust's own start-up code belongs to the cost of a launch, so it must not be subtracted.
#![no_main]

// SAFETY: with `no_main`, nothing else defines this symbol.
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    0
}
