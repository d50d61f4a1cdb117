//! A vCPU's end of the BPF bridge: the mailbox that `hooks.bpf.c` writes, and the signal that comes
//! with each call.

use std::ptr::{from_ref, null};
use std::sync::atomic::Ordering;

use libc::{SYS_rt_sigprocmask, SYS_rt_sigtimedwait};
use vsbi::abi::sse;
use vsbi::platform::sstatus::SPP;

use super::KEY;
use crate::kvm::Error;
use crate::kvm::transport::{RegisterSet, Transport, Wanted};
use crate::kvm::vcpu::{Exit, KvmVcpu, SbiCall};
use crate::sys::signals::Signal;

/// It lives in the unused tail of the `kvm_run` page. That page is never swapped out, which matters
/// because the bridge cannot take a page fault.
#[repr(C)]
struct Mailbox {
    /// No call that the bridge takes has the extension 0.
    call: SbiCall,
    /// The signal was not seen to be pending in time, so the guest may have run on.
    late: u64,
    has_registers: u64,
    /// The first six hot registers as `KVM_RUN` returned, with the mode as the SPP bit of an `sstatus`.
    registers: [u64; 6],
    _padding: [u64; 2],
}

const MAILBOX_OFFSET: usize = 3072;
const _: () = assert!(
    size_of::<kvm_bindings::kvm_run>() <= MAILBOX_OFFSET
        && MAILBOX_OFFSET + size_of::<Mailbox>() <= 4096
);

fn mailbox(vcpu: &KvmVcpu) -> *mut Mailbox {
    vcpu.run_page().wrapping_add(MAILBOX_OFFSET).cast()
}

#[derive(Default)]
pub struct Bpf {
    /// A call's signal costs half as much if we collect it than if a handler runs. For that it is
    /// blocked except inside `KVM_RUN`, which makes every run a little dearer. So that begins only
    /// when the guest makes a standard SSE call.
    collecting: bool,
}

impl Transport for Bpf {
    fn run(
        &mut self,
        vcpu: &mut KvmVcpu,
        dirty: &RegisterSet,
        known: &mut RegisterSet,
        wanted: Wanted,
    ) -> Result<Exit, Error> {
        dirty.write_to(vcpu)?;
        let (mailbox, wanted) = (
            mailbox(vcpu),
            u64::from(wanted.overflows) | u64::from(wanted.timer) << 1,
        );
        // SAFETY: the mailbox lies in the vCPU's page and apart from `kvm_run`, any bits are valid
        // in it, and the bridge writes it only during this run.
        let (exit, mailbox) = unsafe {
            ((*mailbox).call.extension, (*mailbox).has_registers) = (0, 0);
            (vcpu.run_with([KEY, mailbox as u64, wanted])?, &*mailbox)
        };
        if mailbox.has_registers != 0 {
            let [pc, mode, a6, a7, sstatus, sepc] = mailbox.registers;
            let values = [pc, u64::from(mode & SPP != 0), a6, a7, sstatus, sepc];
            (values.into_iter().enumerate()).for_each(|(index, value)| known.insert(index, value));
        }
        // If there was a call, whether the guest was stopped right after it.
        let prompt = (mailbox.call.extension != 0).then_some(mailbox.late == 0);
        // Every handler sets `immediate_exit`, so without it a collected signal must be the cause.
        let unexplained =
            || exit == Exit::Interrupted && vcpu.immediate_exit().load(Ordering::Relaxed) == 0;
        let signalled = match self.collecting {
            true if prompt == Some(true) => collect(true),
            true => (prompt.is_some() || unexplained()) && collect(false),
            false => Signal::BridgedCall.take(),
        };
        if !self.collecting && mailbox.call.extension == sse::EID {
            self.collecting = true;
            // Any other blocked signal has to stay so: once pending, it would end every run at once.
            vcpu.block_while_running(mask(libc::SIG_BLOCK))?;
        }
        Ok(match (prompt, signalled, exit) {
            (Some(true), _, Exit::Interrupted) => Exit::Bridged,
            // A KVM that forwards the call by itself has done so, and once is enough.
            (Some(true), _, exit) | (None, false, exit) => exit,
            (Some(false), ..) | (None, true, _) => Exit::BridgeMissed,
        })
    }

    fn bridged_call(&self, vcpu: &KvmVcpu) -> SbiCall {
        // SAFETY: as in `run`.
        unsafe { (*mailbox(vcpu)).call }
    }
}

impl Drop for Bpf {
    /// The thread's next vCPU would not unblock the signal.
    fn drop(&mut self) {
        if self.collecting {
            mask(libc::SIG_UNBLOCK);
        }
    }
}

/// The kernel's signal set is one word.
const CALL_SET: u64 = 1 << (Signal::BridgedCall as i32 - 1);
const SET_BYTES: usize = size_of::<u64>();

/// Blocks or unblocks the signal, and returns the set that was blocked before.
fn mask(how: i32) -> u64 {
    let mut old = 0;
    // SAFETY: the kernel reads one word, and writes one.
    unsafe { libc::syscall(SYS_rt_sigprocmask, how, &CALL_SET, &raw mut old, SET_BYTES) };
    old
}

/// Takes the signal. To `wait` is cheaper, and right if the bridge saw the signal pending.
#[inline]
fn collect(wait: bool) -> bool {
    let at_once = &[0_i64; 2];
    let timeout = if wait { null() } else { from_ref(at_once) };
    // SAFETY: the kernel reads one word and a `timespec`, and no details are asked for.
    unsafe { libc::syscall(SYS_rt_sigtimedwait, &CALL_SET, 0_usize, timeout, SET_BYTES) > 0 }
}
