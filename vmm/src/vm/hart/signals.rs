//! The two signals that get a hart's thread out of `KVM_RUN`: a kick, and a counter's alarm.
//!
//! A signal that arrives during `KVM_RUN` ends it. One that arrives just before would be lost, so
//! the handler sets `immediate_exit`. Neither signal queues, so no guest can fill a queue.

use std::ptr::{from_ref, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering};

use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::signal::register_signal_handler;

use crate::vm::kvm::Vcpu;

const KICK: c_int = libc::SIGUSR1;
pub const ALARM: c_int = libc::SIGUSR2;

thread_local! {
    static IMMEDIATE_EXIT: AtomicPtr<AtomicU8> = const { AtomicPtr::new(null_mut()) };
    static ALARM_RANG: AtomicBool = const { AtomicBool::new(false) };
}

pub fn install_signal_handlers() -> std::io::Result<()> {
    for signal in [KICK, ALARM] {
        register_signal_handler(signal, on_signal)?;
    }
    // Our parent may have left them blocked, and threads inherit that.
    let both = vmm_sys_util::signal::create_sigset(&[KICK, ALARM])?;
    // SAFETY: the set is initialised, and no old one is asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const both, null_mut()) };
    Ok(())
}

extern "C" fn on_signal(signal: c_int, _: *mut siginfo_t, _: *mut c_void) {
    if signal == ALARM {
        ALARM_RANG.with(|rang| rang.store(true, Ordering::Relaxed));
    }
    // SAFETY: `aim_at` is called again before the vCPU that this points into is dropped.
    if let Some(flag) = unsafe {
        IMMEDIATE_EXIT
            .with(|flag| flag.load(Ordering::Relaxed))
            .as_ref()
    } {
        flag.store(1, Ordering::Relaxed);
    }
}

/// Says which vCPU this thread runs. Call it again before that vCPU is dropped.
pub(super) fn aim_at(vcpu: Option<&Vcpu>) {
    let flag = vcpu.map_or(null_mut(), |vcpu| {
        from_ref(vcpu.immediate_exit()).cast_mut()
    });
    IMMEDIATE_EXIT.with(|slot| slot.store(flag, Ordering::SeqCst));
}

/// Whether a counter's alarm has reached this thread since the last call.
pub(super) fn take_alarm() -> bool {
    ALARM_RANG.with(|rang| rang.swap(false, Ordering::SeqCst))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ThreadId {
    pid: u32,
    pub tid: i32,
}

thread_local! {
    static CURRENT: ThreadId = ThreadId {
        pid: std::process::id(),
        // SAFETY: gettid cannot fail and touches no memory.
        tid: unsafe { libc::gettid() },
    };
}

impl ThreadId {
    pub fn current() -> Self {
        CURRENT.with(|id| *id)
    }

    pub fn kick(self) {
        if self.tid == Self::current().tid {
            // A hart that rings for itself can save the system call.
            return on_signal(KICK, null_mut(), null_mut());
        }
        // SAFETY: tgkill touches no memory. It is `pthread_kill` less three system calls.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.tid, KICK) };
    }
}
