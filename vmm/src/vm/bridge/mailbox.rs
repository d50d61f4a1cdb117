//! What the bridge writes for one vCPU. The layout is that of `hooks.bpf.c`.

use super::KEY;
use crate::vm::kvm::SbiExit;

/// It lives in the unused tail of the `kvm_run` page. That page is never swapped out, which matters
/// because the bridge cannot take a page fault.
#[derive(Debug)]
#[repr(C)]
pub struct Mailbox {
    /// No call that the bridge takes has the extension 0.
    pub call: SbiExit,
    /// The signal was not seen to be pending in time, so the guest may have run on.
    late: u64,
    mirrored: u64,
    mirror: Mirror,
    _padding: [u64; 2],
}

/// Registers as `KVM_RUN` returned.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Mirror {
    pub pc: u64,
    /// An `sstatus` whose SPP bit is the guest's privilege mode.
    pub mode: u64,
    pub a6: u64,
    pub a7: u64,
    pub sstatus: u64,
    pub sepc: u64,
}

impl Mailbox {
    /// Where it lies in the page.
    pub const OFFSET: usize = 3072;

    /// Asks for a signal when a counter of KVM's own PMU overflows.
    pub const WANT_OVERFLOWS: u64 = 1 << 0;
    /// Asks for the guest's `set_timer` calls.
    pub const WANT_TIMER: u64 = 1 << 1;

    /// Empties it, and returns the spare arguments that make a `KVM_RUN` use it.
    #[inline]
    pub fn open(&mut self, wanted: u64) -> [u64; 3] {
        (self.call.extension, self.mirrored) = (0, 0);
        [KEY, std::ptr::from_mut(self) as u64, wanted]
    }

    /// If the last run ended with a call, whether the guest was stopped right after it.
    #[inline]
    pub fn call_was_prompt(&self) -> Option<bool> {
        (self.call.extension != 0).then_some(self.late == 0)
    }

    #[inline]
    pub fn mirror(&self) -> Option<&Mirror> {
        (self.mirrored != 0).then_some(&self.mirror)
    }
}

const _: () = assert!(size_of::<kvm_bindings::kvm_run>() <= Mailbox::OFFSET);
const _: () = assert!(Mailbox::OFFSET + size_of::<Mailbox>() <= 4096);
