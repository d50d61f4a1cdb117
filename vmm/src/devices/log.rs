//! Reports of faults that a guest can cause as often as it likes.

use std::fmt::Display;

/// So many faults are logged one by one. After them, only each power of two is.
const IN_FULL: u64 = 8;

/// One device's faults. No guest can make it write more than about fifty lines.
pub struct FaultLog {
    name: String,
    count: u64,
}

impl FaultLog {
    pub fn new(name: String) -> Self {
        Self { name, count: 0 }
    }

    #[cold]
    pub fn report(&mut self, fault: impl Display) {
        self.count += 1;
        let Self { name, count } = self;
        let line = match *count {
            ..IN_FULL => format!("{name}: {fault}"),
            _ if count.is_power_of_two() => {
                format!("{name}: {fault} (fault {count}; the next report is at twice that)")
            }
            _ => return,
        };
        crate::log::warn(line);
    }
}
