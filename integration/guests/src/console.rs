//! The debug console. A line goes out in one call and takes no lock, so handlers may print.

use core::fmt::{self, Write};

use crate::sbi;

#[macro_export]
macro_rules! println {
    ($($format:tt)*) => { $crate::console::print_line(format_args!($($format)*)) };
}

struct Line {
    bytes: [u8; 256],
    length: usize,
}

impl Line {
    fn flush(&mut self) {
        let mut rest = &self.bytes[..self.length];
        while !rest.is_empty() {
            match sbi::call(sbi::CONSOLE, 0, [rest.len() as u64, rest.as_ptr() as u64]) {
                Ok(written) => rest = &rest[crate::boot::index(written)..],
                Err(_) => sbi::power_off(true),
            }
        }
        self.length = 0;
    }
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            if self.length == self.bytes.len() {
                self.flush();
            }
            self.bytes[self.length] = byte;
            self.length += 1;
        }
        Ok(())
    }
}

pub fn print_line(text: fmt::Arguments) {
    let mut line = Line {
        bytes: [0; _],
        length: 0,
    };
    let _ = writeln!(line, "{text}");
    line.flush();
}
