//! A hart's end of the bridge: finding out, after each run, whether it ended with a call.

use std::ptr::null_mut;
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
    #[inline]
    pub fn interpret(&mut self, vcpu: &mut Vcpu, exit: Exit) -> Result<Exit, kvm::Error> {
        let call = vcpu.mailbox().call();
        // Every handler sets `immediate_exit`, so without it a collected signal must be the cause.
        let unexplained = || {
            matches!(exit, Exit::Interrupted) && vcpu.immediate_exit().load(Ordering::Relaxed) == 0
        };
        let signalled = match self.collecting {
            true => (call.is_some() || unexplained()) && collect(),
            false => signals::take(Signal::BridgedCall),
        };
        if !self.collecting && call.is_some_and(|(call, _)| call.extension == sse::EID) {
            vcpu.unblock_signals_while_running()?;
            mask(libc::SIG_BLOCK);
            self.collecting = true;
        }
        Ok(match (call, signalled, exit) {
            (Some((call, true)), _, Exit::Interrupted) => Exit::Bridged(call),
            // A KVM that forwards the call by itself has done so, and once is enough.
            (Some((_, true)), _, exit) | (None, false, exit) => exit,
            (Some((_, false)), ..) | (None, true, _) => Exit::BridgeMissed,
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

fn mask(how: i32) {
    // SAFETY: the kernel reads one word, and no old mask is asked for.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            how,
            &CALL_SET,
            null_mut::<u64>(),
            size_of::<u64>(),
        )
    };
}

/// Takes the signal if it is pending.
#[inline]
fn collect() -> bool {
    let at_once = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the kernel reads one word and the timeout, and no details are asked for.
    unsafe {
        libc::syscall(
            libc::SYS_rt_sigtimedwait,
            &CALL_SET,
            null_mut::<u64>(),
            &raw const at_once,
            size_of::<u64>(),
        ) > 0
    }
}
