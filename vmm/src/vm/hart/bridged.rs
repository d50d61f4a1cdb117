//! A hart's end of the bridge: finding out, after each run, whether it ended with a call.

use std::ptr::{from_ref, null, null_mut};
use std::sync::atomic::Ordering;

use vsbi::abi::sse;

use super::signals::{self, Signal};
use crate::vm::bridge::CALL_SIGNAL;
use crate::vm::kvm::{self, Exit, Vcpu};

/// The signal that comes with each call costs half as much if we collect it than if a handler runs.
/// For that it is blocked except inside `KVM_RUN`, which makes every run a little dearer. So that
/// begins only when the guest makes a standard SSE call.
#[derive(Debug, Default)]
pub(super) struct Calls {
    collecting: bool,
}

impl Calls {
    /// What a run that used the mailbox really ended with.
    #[inline(always)]
    pub fn interpret(&mut self, vcpu: &mut Vcpu, exit: Exit) -> Result<Exit, kvm::Error> {
        let prompt = vcpu.mailbox().call_was_prompt();
        // Every handler sets `immediate_exit`, so without it a collected signal must be the cause.
        let unexplained =
            || exit == Exit::Interrupted && vcpu.immediate_exit().load(Ordering::Relaxed) == 0;
        let signalled = match self.collecting {
            true if prompt == Some(true) => collect(None),
            true => (prompt.is_some() || unexplained()) && collect(Some(&AT_ONCE)),
            false => signals::take(Signal::BridgedCall),
        };
        if !self.collecting && vcpu.mailbox().call.extension == sse::EID {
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
}

impl Drop for Calls {
    /// The thread's next vCPU would not unblock the signal.
    fn drop(&mut self) {
        if self.collecting {
            mask(libc::SIG_UNBLOCK);
        }
    }
}

/// The kernel's signal set is one word.
const CALL_SET: u64 = 1 << (CALL_SIGNAL - 1);

/// Blocks or unblocks the signal, and returns the set that was blocked before.
fn mask(how: i32) -> u64 {
    let mut old = 0;
    // SAFETY: the kernel reads one word, and writes one.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            how,
            &CALL_SET,
            &raw mut old,
            size_of::<u64>(),
        )
    };
    old
}

const AT_ONCE: libc::timespec = libc::timespec {
    tv_sec: 0,
    tv_nsec: 0,
};

/// Takes the signal. Having no timeout is cheaper, and right if the bridge saw the signal pending.
#[inline]
fn collect(timeout: Option<&libc::timespec>) -> bool {
    // SAFETY: the kernel reads one word and the timeout, and no details are asked for.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigtimedwait,
            &CALL_SET,
            null_mut::<u64>(),
            timeout.map_or(null(), from_ref),
            size_of::<u64>(),
        ) > 0
    }
}
