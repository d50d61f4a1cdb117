//! Printing, from any context.
//!
//! A line is formatted on the stack and leaves in one SBI call, so lines do not mix. The lock only
//! keeps the lines of one report together, which is why a handler can afford to ignore it.

use core::fmt::{self, Write};
use core::hint::spin_loop;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;

use crate::hart::Hart;
use crate::preempt::{self, IrqGuard};
use crate::{sbi, time};

macro_rules! println {
    ($($format:tt)*) => { $crate::console::print_line(format_args!($($format)*)) };
}
pub(crate) use println;

/// The holder's hart ID plus one, or zero.
static HOLDER: AtomicUsize = AtomicUsize::new(0);

/// How long an SSE handler waits for another hart, which may be the one that hangs.
const PATIENCE: Duration = Duration::from_secs(1);

/// Keeps other harts off the console. It nests, also from a handler into the code it interrupted.
pub struct Console {
    outermost: bool,
    _irq: IrqGuard,
}

fn ticket() -> usize {
    Hart::this().id() + 1
}

impl Console {
    pub fn hold() -> Self {
        let _irq = IrqGuard::new();
        let outermost = HOLDER.load(Relaxed) != ticket();
        let start = time::now();
        let take = || HOLDER.compare_exchange(0, ticket(), Acquire, Relaxed);
        while outermost && take().is_err() {
            if preempt::nmi_depth() > 0 && time::since(start) > PATIENCE {
                HOLDER.swap(ticket(), Acquire);
                break;
            }
            spin_loop();
        }
        Self { outermost, _irq }
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        if self.outermost {
            // Fails if a handler has taken the console away.
            let _ = HOLDER.compare_exchange(ticket(), 0, Release, Relaxed);
        }
    }
}

struct Line {
    bytes: [u8; 256],
    length: usize,
}

impl Line {
    fn flush(&mut self) {
        let mut rest = &self.bytes[..core::mem::take(&mut self.length)];
        while !rest.is_empty()
            && let Ok(written) = sbi::console_write(rest)
        {
            rest = rest.get(written..).unwrap_or_default();
        }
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
    let _console = Console::hold();
    let mut line = Line {
        bytes: [0; _],
        length: 0,
    };
    let _ = writeln!(line, "{text}");
    line.flush();
}
