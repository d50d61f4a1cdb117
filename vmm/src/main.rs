//! The `hartbreak` binary.

use std::process::ExitCode;

fn main() -> ExitCode {
    // SAFETY: it takes no pointer. A write past RLIMIT_FSIZE then merely fails.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    // Where panics unwind, a vCPU's would leave the other threads waiting for it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort()
    }));
    vmm::cli::main().into()
}
