//! Locking and waiting, without the poison: a panic on any thread ends the VMM anyway.

use std::os::fd::{AsRawFd, BorrowedFd};
pub use std::sync::atomic;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::Thread;
use std::time::Duration;

use rustix::process::getpid;
use rustix::thread::{sched_getaffinity, sched_setaffinity};

/// Locks a mutex.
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

/// Whether `fd` becomes ready for `events`, or fails, within `milliseconds` (-1: no limit).
pub fn poll(fd: BorrowedFd, events: i16, milliseconds: i32) -> bool {
    let mut entry = libc::pollfd {
        fd: fd.as_raw_fd(),
        events,
        revents: 0,
    };
    // SAFETY: the pointer is to one live `pollfd`, and the count says one.
    unsafe { libc::poll(&raw mut entry, 1, milliseconds) > 0 }
}
