//! The debug console. A line goes out in one call and takes no lock, so handlers may print.

use core::fmt::{self, Write};

use arrayvec::ArrayString;

use crate::{boot, sbi};

#[macro_export]
macro_rules! println {
    ($($format:tt)*) => { $crate::console::print_line(format_args!($($format)*)) };
}

pub fn print_line(text: fmt::Arguments) {
    // Room for two whole sets of registers.
    let mut line = ArrayString::<4096>::new();
    let _ = writeln!(line, "{text}");
    let mut rest = line.as_bytes();
    while !rest.is_empty() {
        match sbi::call(sbi::CONSOLE, 0, [rest.len() as u64, rest.as_ptr() as u64]) {
            Ok(written) => rest = &rest[boot::index(written)..],
            Err(_) => sbi::power_off(true),
        }
    }
}
