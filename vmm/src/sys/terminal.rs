//! The user's terminal: raw while we are its foreground job, and put back when we stop or end.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::*;
use rustix::process::getpgrp;
use rustix::stdio::stdin;
use rustix::termios::OptionalActions::Now;
use rustix::termios::{Termios, tcgetattr, tcgetpgrp, tcsetattr};
use vmm_sys_util::timerfd::TimerFd;

static SAVED: OnceLock<Termios> = OnceLock::new();
/// Whether we have made the terminal raw, and no shell has had it since.
static RAW: AtomicBool = AtomicBool::new(false);
/// Expires when [`acquire`] should be called again.
static TIMER: OnceLock<TimerFd> = OnceLock::new();

/// How often a background job looks for `fg`, for which bash sends a running job no signal.
const POLL_NANOSECONDS: i64 = 100_000_000;

/// Signals that end a process. A panic ends in SIGABRT or in `exit`.
const FATAL: [c_int; 15] = [
    SIGHUP, SIGINT, SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGUSR1, SIGSEGV, SIGUSR2,
    SIGALRM, SIGTERM, SIGXCPU, SIGSYS,
];

/// Whether a shell has put us in the background, where touching the terminal would stop us.
fn in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|owner| owner != getpgrp())
}

/// Prepares for job control and for every way to end, and takes the terminal if it is ours.
pub fn set_up() -> io::Result<()> {
    if TIMER.set(TimerFd::new()?).is_ok() {
        // SAFETY: `restore` is a plain function that does not unwind, and SIG_IGN is no pointer.
        unsafe {
            libc::atexit(restore);
            // A read that loses a race with the shell then fails, where it would stop the VM.
            libc::signal(SIGTTIN, SIG_IGN);
        }
        for signal in FATAL {
            catch(signal, restore_and_raise, SA_RESETHAND);
        }
        catch(SIGCONT, on_continue, 0);
        catch_stop();
    }
    acquire().map(drop)
}

/// To be watched for edges, like the terminal itself.
pub fn timer() -> Option<RawFd> {
    TIMER.get().map(TimerFd::as_raw_fd)
}

/// Tells whether the terminal is ours to read, and if so makes sure that it is raw.
pub fn acquire() -> io::Result<bool> {
    if in_background() {
        RAW.store(false, Ordering::SeqCst);
        wake_in(POLL_NANOSECONDS);
        return Ok(false);
    }
    if !RAW.swap(true, Ordering::SeqCst) {
        make_raw()?;
    }
    Ok(true)
}

/// It is async-signal-safe, which `TimerFd::reset` and the lock around it would not be.
fn wake_in(tv_nsec: i64) {
    let time = |tv_nsec| libc::timespec { tv_sec: 0, tv_nsec };
    let once = libc::itimerspec {
        it_interval: time(0),
        it_value: time(tv_nsec),
    };
    if let Some(timer) = timer() {
        // SAFETY: the timer is never closed, and the one pointer is to a live value.
        unsafe { libc::timerfd_settime(timer, 0, &raw const once, std::ptr::null_mut()) };
    }
}

fn make_raw() -> io::Result<()> {
    let mut mode = tcgetattr(stdin())?;
    if SAVED.set(mode.clone()).is_ok() {
        crate::sys::log::warn("this terminal is the guest's console; Ctrl-A x quits");
    }
    // Output stays cooked: our own messages, and many bare-metal guests, end lines with LF.
    let output = mode.output_modes;
    mode.make_raw();
    mode.output_modes = output;
    Ok(tcsetattr(stdin(), Now, &mode)?)
}

fn catch(signal: c_int, handler: extern "C" fn(c_int), flags: c_int) {
    // One that is ignored or handled does not end us, but for the two that Rust's runtime handles
    // in order to name a stack overflow.
    let keep = |action| action != SIG_DFL && ![SIGSEGV, SIGBUS].contains(&signal);
    super::signals::set_action(signal, handler, flags | SA_ONSTACK, keep);
}

/// Puts the terminal back as it was, if we changed it. It is async-signal-safe.
pub extern "C" fn restore() {
    if let Some(mode) = SAVED.get().filter(|_| !in_background()) {
        // It fails if the terminal has hung up, which leaves nothing to restore.
        let _ = tcsetattr(stdin(), Now, mode);
    }
}

extern "C" fn restore_and_raise(signal: c_int) {
    restore();
    // SAFETY: it takes no pointer. SA_RESETHAND has put the default action back.
    unsafe { libc::raise(signal) };
}

fn catch_stop() {
    catch(SIGTSTP, restore_and_stop, SA_RESETHAND | SA_NODEFER);
}

extern "C" fn restore_and_stop(signal: c_int) {
    // With SA_NODEFER the default action comes at once, and this returns when we are continued.
    restore_and_raise(signal);
    catch_stop();
    // The kernel does not stop a job that has no shell, and then no SIGCONT comes.
    on_continue(SIGCONT);
}

extern "C" fn on_continue(_: c_int) {
    RAW.store(false, Ordering::SeqCst);
    wake_in(1);
}
