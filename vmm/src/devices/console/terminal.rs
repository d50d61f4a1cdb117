//! Raw mode for the user's terminal, undone however the process ends.

use std::io;
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use libc::{STDIN_FILENO, c_int, termios};

static SAVED: OnceLock<termios> = OnceLock::new();

/// Signals that end a process. A panic ends in SIGABRT or in `exit`.
const FATAL: [c_int; 16] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGQUIT,
    libc::SIGILL,
    libc::SIGTRAP,
    libc::SIGABRT,
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGUSR1,
    libc::SIGSEGV,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGTERM,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGSYS,
];

/// Whether a shell has put us in the background, where touching the terminal would stop us.
pub fn in_background() -> bool {
    // SAFETY: neither call takes a pointer.
    let (owner, ours) = unsafe { (libc::tcgetpgrp(STDIN_FILENO), libc::getpgrp()) };
    owner > 0 && owner != ours
}

/// Makes standard input raw until the process ends.
pub fn make_raw() -> io::Result<()> {
    let mut mode = MaybeUninit::<termios>::zeroed();
    // SAFETY: the pointer is to room for one `termios`.
    if unsafe { libc::tcgetattr(STDIN_FILENO, mode.as_mut_ptr()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: `termios` is plain integers, zeroed and then filled in.
    let mut mode = unsafe { mode.assume_init() };
    if SAVED.set(mode).is_ok() {
        // SAFETY: `restore` is a plain function that does not unwind.
        unsafe { libc::atexit(restore) };
        FATAL.into_iter().for_each(restore_on);
    }
    // Output stays cooked: our own messages, and many bare-metal guests, end lines with LF.
    let output = mode.c_oflag;
    // SAFETY: the pointer is to a live `termios`.
    unsafe { libc::cfmakeraw(&raw mut mode) };
    mode.c_oflag = output;
    // SAFETY: as above.
    match unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, &raw const mode) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn restore_on(signal: c_int) {
    // SAFETY: all zeros is a valid `sigaction`, both pointers are to a live one or null, and
    // the handler calls only async-signal-safe functions.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        // One that is ignored or handled does not end us, but for the two that Rust's runtime
        // handles in order to name a stack overflow.
        if action.sa_sigaction == libc::SIG_DFL || [libc::SIGSEGV, libc::SIGBUS].contains(&signal) {
            action.sa_sigaction = restore_and_die as *const () as usize;
            action.sa_flags = libc::SA_RESETHAND | libc::SA_ONSTACK;
            libc::sigaction(signal, &raw const action, std::ptr::null_mut());
        }
    }
}

/// Puts the terminal back as it was, if we changed it. It is async-signal-safe.
pub extern "C" fn restore() {
    if let Some(mode) = SAVED.get().filter(|_| !in_background()) {
        // SAFETY: the pointer is to a `termios` that lives for ever.
        unsafe { libc::tcsetattr(STDIN_FILENO, libc::TCSANOW, mode) };
    }
}

extern "C" fn restore_and_die(signal: c_int) {
    restore();
    // SAFETY: it takes no pointer. SA_RESETHAND has put the default action back.
    unsafe { libc::raise(signal) };
}
