//! The `hartbreak` binary.
//!
//! It starts without Rust's runtime, whose stack-overflow handler reads `/proc/self/maps` and gives
//! every thread a second stack: a tenth of a VM's launch. An overflow still hits a guard page.

#![cfg_attr(not(test), no_main)]

#[global_allocator]
static HEAP: vmm::heap::Heap = vmm::heap::Heap;

// SAFETY: with `no_main`, nothing else defines this symbol.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
extern "C" fn main() -> std::ffi::c_int {
    let mut standard = [0, 1, 2].map(|fd| libc::pollfd {
        fd,
        events: 0,
        revents: 0,
    });
    // SAFETY: no other thread runs yet, `poll` writes only the array, and the path ends with a NUL.
    unsafe {
        // Were one of these closed, the next file that we open, perhaps a disk, would get the console.
        libc::poll(standard.as_mut_ptr(), 3, 0);
        for _ in standard
            .iter()
            .filter(|descriptor| descriptor.revents & libc::POLLNVAL != 0)
        {
            libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
        }
        // A write to a closed pipe, or past RLIMIT_FSIZE, then merely fails.
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
        // Harts hardly allocate, and an arena for each would cost more than it saves.
        #[cfg(target_env = "gnu")]
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    // Where panics unwind, a hart's would leave the other threads waiting for it.
    if cfg!(panic = "unwind") {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort()
        }));
    }
    std::process::exit(vmm::cli::main().into())
}
