//! Raw mode for the user's terminal, undone however the process ends.

use std::io;
use std::sync::OnceLock;

use libc::c_int;
use rustix::process::getpgrp;
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions::Now, Termios, tcgetattr, tcgetpgrp, tcsetattr};

static SAVED: OnceLock<Termios> = OnceLock::new();

/// Signals that end a process. A panic ends in SIGABRT or in `exit`.
const FATAL: [c_int; 15] = [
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
    libc::SIGSYS,
];

/// Whether a shell has put us in the background, where touching the terminal would stop us.
pub fn in_background() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|owner| owner != getpgrp())
}

/// Makes standard input raw until the process ends.
pub fn make_raw() -> io::Result<()> {
    let mut mode = tcgetattr(stdin())?;
    if SAVED.set(mode.clone()).is_ok() {
        // SAFETY: `restore` is a plain function that does not unwind.
        unsafe { libc::atexit(restore) };
        FATAL.into_iter().for_each(restore_on);
    }
    // Output stays cooked: our own messages, and many bare-metal guests, end lines with LF.
    let output = mode.output_modes;
    mode.make_raw();
    mode.output_modes = output;
    Ok(tcsetattr(stdin(), Now, &mode)?)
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
        // It fails if the terminal has hung up, which leaves nothing to restore.
        let _ = tcsetattr(stdin(), Now, mode);
    }
}

extern "C" fn restore_and_die(signal: c_int) {
    restore();
    // SAFETY: it takes no pointer. SA_RESETHAND has put the default action back.
    unsafe { libc::raise(signal) };
}
