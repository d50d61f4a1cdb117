//! Locking and waiting, without the poison: a panic on any thread ends the VMM anyway.

use std::os::fd::BorrowedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

#[inline]
pub fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits while `condition` holds, for at most `limit`.
pub fn wait_while<'a, T>(
    condvar: &Condvar,
    guard: MutexGuard<'a, T>,
    limit: Option<Duration>,
    condition: impl FnMut(&mut T) -> bool,
) -> MutexGuard<'a, T> {
    match limit {
        Some(limit) => {
            let result = condvar.wait_timeout_while(guard, limit, condition);
            result.unwrap_or_else(PoisonError::into_inner).0
        }
        None => condvar
            .wait_while(guard, condition)
            .unwrap_or_else(PoisonError::into_inner),
    }
}

/// Starts a helper thread on the main thread's CPUs. A hart that starts it may be pinned to one.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<Thread> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(|| {
        // If this fails, the thread merely stays where its parent was.
        let _ = sched_getaffinity(Some(getpid())).and_then(|cpus| sched_setaffinity(None, &cpus));
        body();
    });
    Ok(thread?.thread().clone())
}

/// Whether `fd` becomes ready for `events`, or fails, at once or after a `wait`.
pub fn poll(fd: BorrowedFd, events: PollFlags, wait: bool) -> bool {
    let timeout = (!wait).then_some(Timespec::default());
    let mut entry = [PollFd::from_borrowed_fd(fd, events)];
    rustix::event::poll(&mut entry, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}

/// Among much else, how often this thread has slept and been preempted.
pub fn thread_usage() -> libc::rusage {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    }
}
