//! The signals that get a hart's thread out of `KVM_RUN`.
//!
//! A signal that arrives during `KVM_RUN` ends it. One that arrives just before would be lost, so
//! the handler sets `immediate_exit`. None of them queues, so no guest can fill a queue.

use std::cell::Cell;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, Ordering};

use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::signal::register_signal_handler;

use crate::vm::bridge::{CALL_SIGNAL, KICK_SIGNAL, OVERFLOW_SIGNAL};
use crate::vm::kvm::{ImmediateExit, Vcpu};

pub const KICK: c_int = KICK_SIGNAL;
pub const ALARM: c_int = libc::SIGUSR2;
pub const TICK: c_int = libc::SIGPROF;

/// The signals that mean more than "look at the doorbell".
#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub(super) enum Signal {
    /// One of our counters may have overflowed.
    Alarm = ALARM,
    /// The profiler wants a sample.
    Tick = TICK,
    BridgedCall = CALL_SIGNAL,
    /// A counter of KVM's own PMU has overflowed.
    KvmOverflow = OVERFLOW_SIGNAL,
}

impl Signal {
    const fn bit(self) -> u32 {
        1 << self as i32
    }
}

thread_local! {
    static IMMEDIATE_EXIT: AtomicPtr<AtomicU8> = const { AtomicPtr::new(null_mut()) };
    /// Keeps the byte mapped that [`IMMEDIATE_EXIT`] points to.
    static CURRENT_VCPU: Cell<Option<CurrentVcpu>> = const { Cell::new(None) };
    /// A bit for each signal that has come, by its number.
    static RECEIVED: AtomicU32 = const { AtomicU32::new(0) };
}

pub fn install_signal_handlers() -> std::io::Result<()> {
    catch(&[KICK, ALARM, CALL_SIGNAL, OVERFLOW_SIGNAL])
}

pub(super) fn catch(all: &[c_int]) -> std::io::Result<()> {
    for &signal in all {
        register_signal_handler(signal, on_signal)?;
    }
    // Our parent may have left them blocked, and threads inherit that.
    let all = vmm_sys_util::signal::create_sigset(all)?;
    // SAFETY: the set is initialised, and no old one is asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const all, null_mut()) };
    Ok(())
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. A process cannot send a code above 0, so a
    // stray `kill` does not pass for the bridge. A stray alarm or tick is harmless.
    if unsafe { (*info).si_code } > 0 || matches!(signal, ALARM | TICK) {
        RECEIVED.with(|received| received.fetch_or(1 << signal, Ordering::Relaxed));
    }
    cut_run_short();
}

/// Makes this thread's next `KVM_RUN` return at once, if it has a vCPU. A signal handler may call it.
pub fn cut_run_short() {
    // SAFETY: a [`CurrentVcpu`] keeps the byte mapped, and takes the pointer away before it goes.
    if let Some(flag) = unsafe {
        IMMEDIATE_EXIT
            .with(|flag| flag.load(Ordering::Relaxed))
            .as_ref()
    } {
        flag.store(1, Ordering::Relaxed);
    }
}

struct CurrentVcpu(ImmediateExit);

impl Drop for CurrentVcpu {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.with(|slot| slot.store(null_mut(), Ordering::SeqCst));
    }
}

/// Says which vCPU this thread runs.
pub(super) fn aim_at(vcpu: &Vcpu) {
    let current = CurrentVcpu(vcpu.share_immediate_exit());
    let flag = current.0.as_ptr();
    CURRENT_VCPU.set(Some(current));
    IMMEDIATE_EXIT.with(|slot| slot.store(flag, Ordering::SeqCst));
}

/// Has the signals of a descriptor go to the calling thread.
pub fn signal_this_thread(fd: c_int) -> std::io::Result<()> {
    const F_OWNER_TID: i32 = 0;
    let owner = [F_OWNER_TID, ThreadId::current().tid];
    // SAFETY: `owner` is laid out as the `f_owner_ex` that the call reads.
    match unsafe { libc::fcntl(fd, super::F_SETOWN_EX, owner.as_ptr()) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

/// Whether one of these signals has reached this thread since it was last taken.
#[inline(always)]
pub(super) fn any<const N: usize>(signals: [Signal; N]) -> bool {
    let received = RECEIVED.with(|received| received.load(Ordering::Relaxed));
    received & signals.iter().fold(0, |bits, signal| bits | signal.bit()) != 0
}

/// Whether a signal has reached this thread since the last call.
#[inline(always)]
pub(super) fn take(signal: Signal) -> bool {
    let came = any([signal]);
    if came {
        RECEIVED.with(|received| received.fetch_and(!signal.bit(), Ordering::SeqCst));
    }
    came
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ThreadId {
    pid: u32,
    pub tid: i32,
}

thread_local! {
    static CURRENT: ThreadId = ThreadId {
        pid: std::process::id(),
        // Not libc's wrapper: std declares that weak, and a static link with LTO leaves it null.
        // SAFETY: gettid cannot fail and touches no memory.
        tid: unsafe { libc::syscall(libc::SYS_gettid) }.try_into().unwrap_or(0),
    };
}

impl ThreadId {
    pub fn current() -> Self {
        CURRENT.with(|id| *id)
    }

    pub fn kick(self) {
        if self.tid == Self::current().tid {
            // A hart that rings for itself can save the system call.
            return cut_run_short();
        }
        // SAFETY: tgkill touches no memory. It is `pthread_kill` less three system calls.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.tid, KICK) };
    }
}
