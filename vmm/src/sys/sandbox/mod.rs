//! The sandbox: what is left to a VMM that a guest has taken over.
//!
//! It is entered once, by the only thread, when every file is open and no hart has run. All later
//! threads inherit it. Landlock takes away the file system, the network and signals to other
//! processes; seccomp takes away every system call that a running VM does not need.

mod filter;
mod policy;

use std::io::{self, Write};

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetError, RulesetStatus, Scope,
};
use libc::{c_int, c_void, siginfo_t};

use super::{log, signals, terminal};

/// The status with which a forbidden call ends us, as if by SIGSYS.
const STATUS: i32 = 128 + libc::SIGSYS;

/// `hottest_ioctl` is the request that the filter checks first.
pub fn enter(hottest_ioctl: u32) -> io::Result<()> {
    if !give_up_files().map_err(io::Error::other)? {
        log::warn("this kernel has no Landlock, so the sandbox is seccomp alone");
    }
    signals::catch(libc::SIGSYS, on_forbidden_call)?;
    filter::install(&filter::compile(&policy::rules(hottest_ioctl)))
}

/// Tells whether the kernel has Landlock. One that has an older version enforces what it knows.
fn give_up_files() -> Result<bool, RulesetError> {
    let abi = ABI::V6;
    let ruleset = Ruleset::default()
        .handle_access(AccessFs::from_all(abi))?
        .handle_access(AccessNet::from_all(abi))?
        .scope(Scope::from_all(abi))?;
    Ok(ruleset.create()?.restrict_self()?.ruleset != RulesetStatus::NotEnforced)
}

/// The call has not been made. All that is left is to say so.
extern "C" fn on_forbidden_call(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, where the call's number follows three ints,
    // padding and an address. The libc crate has no accessor for it.
    let number = unsafe { info.byte_add(24).cast::<i32>().read() };
    // The thread may be in the allocator, or hold the lock of standard error.
    let mut line = io::Cursor::new([0; 160]);
    let _ = writeln!(
        line,
        "hartbreak: the sandbox stopped the forbidden system call {number}; please report this (--no-sandbox runs without it)"
    );
    let length = line.position().try_into().unwrap_or(0);
    // SAFETY: `write` reads what we wrote of the buffer. Both calls are async-signal-safe.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), length);
        terminal::restore();
        libc::_exit(STATUS);
    }
}

// Only the hosts that run VMs are sure to have Landlock.
#[cfg(all(test, target_arch = "riscv64"))]
mod tests {
    use std::fs::File;
    use std::io::ErrorKind;

    /// In a VM seccomp refuses these first, so only this test sees Landlock's own refusal.
    #[test]
    fn landlock_alone_keeps_a_thread_from_files() {
        let folder = tempfile::tempdir().unwrap();
        let (old, new) = (folder.path().join("old"), folder.path().join("new"));
        File::create(&old).unwrap();
        let attempts = std::thread::spawn(move || {
            assert!(super::give_up_files().unwrap());
            [
                File::open(&old).err(),
                File::create(new).err(),
                std::fs::remove_file(old).err(),
            ]
        });
        let kinds = attempts
            .join()
            .unwrap()
            .map(|error| error.map(|error| error.kind()));
        assert_eq!(kinds, [Some(ErrorKind::PermissionDenied); 3]);
    }
}
