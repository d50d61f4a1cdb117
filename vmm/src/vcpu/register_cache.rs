//! A cache of the registers that events involve.
//!
//! KVM moves one register per ioctl, and those ioctls are most of what an event costs. So each is
//! read at most once per exit, not at all if the exit or the bridge told us its value, and written
//! only if it has changed by the time the guest runs again.

use vsbi::platform::Reg;

use crate::kvm::transport::RegisterSet;

/// The length of `ecall`.
pub const ECALL_BYTES: u64 = 4;

/// What the next `KVM_RUN` will do before anything else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unfinished {
    #[default]
    Nothing,
    /// Store `a0` and `a1`, and step the pc. We can allow for that.
    SbiCall,
    /// Write a register that we do not know, and step the pc by a length that we do not know.
    Access,
}

/// The sets hold values as KVM has them. The methods deal in values as the guest will find them.
#[derive(Debug, Default)]
pub struct RegisterCache {
    pub known: RegisterSet,
    pub dirty: RegisterSet,
    pub unfinished: Unfinished,
}

impl RegisterCache {
    pub fn get(&mut self, index: usize, read: impl FnOnce() -> u64) -> u64 {
        let value = self
            .dirty
            .get(index)
            .or(self.known.get(index))
            .unwrap_or_else(|| {
                let value = read();
                self.known.insert(index, value);
                value
            });
        value.wrapping_add(self.step(index))
    }

    pub fn set(&mut self, index: usize, value: u64) {
        let value = value.wrapping_sub(self.step(index));
        match self.known.get(index) == Some(value) {
            true => self.dirty.remove(index),
            false => self.dirty.insert(index, value),
        }
    }

    /// What KVM is yet to add to a register.
    fn step(&self, index: usize) -> u64 {
        u64::from(index == Reg::Pc as usize && self.unfinished == Unfinished::SbiCall) * ECALL_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PC: usize = Reg::Pc as usize;
    const SEPC: usize = Reg::Sepc as usize;

    #[test]
    fn a_register_is_read_once_and_written_only_if_it_differs() {
        let mut cache = RegisterCache::default();
        assert_eq!([cache.get(SEPC, || 7), cache.get(SEPC, || 8)], [7, 7]);
        cache.set(SEPC, 9);
        assert_eq!((cache.get(SEPC, || 8), cache.dirty.get(SEPC)), (9, Some(9)));
        cache.set(SEPC, 7);
        assert_eq!(cache.dirty.get(SEPC), None);
    }

    #[test]
    fn the_pc_allows_for_an_unfinished_call() {
        let mut cache = RegisterCache {
            unfinished: Unfinished::SbiCall,
            ..Default::default()
        };
        assert_eq!(
            [cache.get(PC, || 0x1000), cache.get(SEPC, || 0x1000)],
            [0x1004, 0x1000]
        );
        cache.set(PC, 0);
        assert_eq!(
            (cache.get(PC, || 1), cache.dirty.get(PC)),
            (0, Some(u64::MAX - 3))
        );
    }
}
