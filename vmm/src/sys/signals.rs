//! The signals that get a vCPU's thread out of `KVM_RUN`.
//!
//! A signal that arrives during `KVM_RUN` ends it. One that arrives just before would be lost, so
//! the handler sets `immediate_exit`. None of them queues, so no guest can fill a queue.

use std::cell::Cell;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, Ordering};

use libc::{c_int, c_void, siginfo_t};
use vmm_sys_util::signal::{register_signal_handler, unblock_signal};

/// From `fcntl.h`; the libc crate has them for few targets.
pub const F_SETSIG: c_int = 10;
pub const F_SETOWN_EX: c_int = 15;

#[derive(Clone, Copy, Debug)]
#[repr(i32)]
pub enum Signal {
    /// Means only "leave `KVM_RUN`".
    Kick = libc::SIGUSR1,
    /// One of our counters may have overflowed.
    Alarm = libc::SIGUSR2,
    /// The profiler wants a sample.
    Tick = libc::SIGPROF,
    /// The bridge has left an SBI call in the mailbox.
    BridgedCall = libc::SIGURG,
    /// A counter of KVM's own PMU has overflowed.
    KvmOverflow = libc::SIGVTALRM,
}

thread_local! {
    static IMMEDIATE_EXIT: AtomicPtr<AtomicU8> = const { AtomicPtr::new(null_mut()) };
    static CURRENT_VCPU: Cell<Option<CurrentVcpu>> = const { Cell::new(None) };
    /// A bit for each signal that has come, by its number.
    static RECEIVED: AtomicU32 = const { AtomicU32::new(0) };
    static CURRENT_THREAD: ThreadId = ThreadId {
        pid: std::process::id(),
        tid: rustix::thread::gettid().as_raw_pid(),
    };
}

impl Signal {
    /// Whether it has reached this thread since it was last taken.
    pub fn is_pending(self) -> bool {
        RECEIVED.with(|received| received.load(Ordering::Relaxed)) & 1 << self as i32 != 0
    }

    pub fn take(self) -> bool {
        let clear =
            |received: &AtomicU32| received.fetch_and(!(1 << self as i32), Ordering::SeqCst);
        self.is_pending() && RECEIVED.with(clear) != 0
    }
}

/// Call it before any vCPU's thread starts, as threads inherit the signal mask.
pub fn install_handlers() -> io::Result<()> {
    use Signal::*;
    let mut all = [Kick, Alarm, Tick, BridgedCall, KvmOverflow].into_iter();
    all.try_for_each(|signal| catch(signal as c_int, on_signal))
}

/// Also unblocks the signal, which our parent may have left blocked.
pub fn catch(
    signal: c_int,
    handler: extern "C" fn(c_int, *mut siginfo_t, *mut c_void),
) -> io::Result<()> {
    register_signal_handler(signal, handler)?;
    unblock_signal(signal).map_err(|error| io::Error::other(error.to_string()))
}

/// Sets a handler, which must be async-signal-safe, unless `keep` says that the present one stays.
/// Returns the former action.
pub fn set_action(
    signal: c_int,
    handler: extern "C" fn(c_int),
    flags: c_int,
    keep: impl Fn(usize) -> bool,
) -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the pointers are to live ones or null.
    unsafe {
        let (mut ours, mut former): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) = (handler as usize, flags | libc::SA_RESTART);
        libc::sigaction(signal, null_mut(), &raw mut former);
        if !keep(former.sa_sigaction) {
            libc::sigaction(signal, &raw const ours, null_mut());
        }
        former
    }
}

extern "C" fn on_signal(signal: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`. A process cannot send a code above 0, so a
    // stray `kill` does not pass for the bridge. A stray alarm or tick is harmless.
    if unsafe { (*info).si_code } > 0
        || [Signal::Alarm as c_int, Signal::Tick as c_int].contains(&signal)
    {
        RECEIVED.with(|received| received.fetch_or(1 << signal, Ordering::Relaxed));
    }
    request_immediate_exit();
}

/// Makes this thread's next `KVM_RUN` return at once, if it has a vCPU. A signal handler may call it.
pub fn request_immediate_exit() {
    let flag = IMMEDIATE_EXIT.with(|flag| flag.load(Ordering::Relaxed));
    // SAFETY: a `CurrentVcpu` keeps the byte alive, and takes the pointer away before it goes.
    if let Some(flag) = unsafe { flag.as_ref() } {
        flag.store(1, Ordering::Relaxed);
    }
}

struct CurrentVcpu {
    _flag: Arc<dyn AsRef<AtomicU8>>,
}

impl Drop for CurrentVcpu {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.with(|slot| slot.store(null_mut(), Ordering::SeqCst));
    }
}

/// Names the `immediate_exit` of the vCPU that this thread runs.
pub fn set_current_vcpu(flag: Arc<dyn AsRef<AtomicU8>>) {
    let pointer = from_ref((*flag).as_ref()).cast_mut();
    CURRENT_VCPU.set(Some(CurrentVcpu { _flag: flag }));
    IMMEDIATE_EXIT.with(|slot| slot.store(pointer, Ordering::SeqCst));
}

/// Has the signals of a descriptor go to the calling thread.
pub fn signal_this_thread(file: &impl AsRawFd) -> io::Result<()> {
    const F_OWNER_TID: i32 = 0;
    let owner = [F_OWNER_TID, ThreadId::current().tid];
    // SAFETY: `owner` is laid out as the `f_owner_ex` that the call reads.
    super::check(unsafe { libc::fcntl(file.as_raw_fd(), F_SETOWN_EX, owner.as_ptr()) })
}

#[derive(Clone, Copy, Debug)]
pub struct ThreadId {
    pid: u32,
    pub tid: i32,
}

impl ThreadId {
    pub fn current() -> Self {
        CURRENT_THREAD.with(|id| *id)
    }

    /// Gets the thread out of `KVM_RUN`.
    pub fn kick(self) {
        if self.tid == Self::current().tid {
            return request_immediate_exit();
        }
        // SAFETY: tgkill touches no memory. It is `pthread_kill` less three system calls.
        unsafe { libc::syscall(libc::SYS_tgkill, self.pid, self.tid, Signal::Kick as c_int) };
    }
}
