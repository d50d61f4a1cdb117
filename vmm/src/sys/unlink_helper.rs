//! Removes a socket's file when the VM ends.
//!
//! The sandbox leaves us no way to remove a file. Landlock could grant one, but only for everything
//! in and below the socket's folder. So a child process, forked before the sandbox and holding
//! nothing of the VM, waits to remove this one file.

use std::ffi::CString;
use std::io::{self, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Removes the file when dropped. If we are killed it leaves the file, which the next VM replaces.
#[derive(Debug)]
pub struct UnlinkHelper {
    child: libc::pid_t,
    order: PipeWriter,
}

impl UnlinkHelper {
    pub fn new(path: &Path) -> io::Result<Self> {
        let inode = path.symlink_metadata()?.ino();
        let path = CString::new(path.as_os_str().as_bytes())?;
        let (orders, order) = io::pipe()?;
        // SAFETY: the child makes only async-signal-safe calls, on values that it inherits, and
        // never returns. All zeros is a valid `stat`.
        unsafe {
            match libc::fork() {
                ..0 => Err(io::Error::last_os_error()),
                0 => {
                    // Out of the terminal's group, so that Ctrl-C does not end it before us.
                    libc::setsid();
                    libc::dup2(orders.as_raw_fd(), 0);
                    libc::syscall(libc::SYS_close_range, 1_u32, u32::MAX, 0_u32);
                    let mut found: libc::stat = std::mem::zeroed();
                    // The path may have been given to another VM since.
                    if libc::read(0, [0_u8].as_mut_ptr().cast(), 1) == 1
                        && libc::lstat(path.as_ptr(), &raw mut found) == 0
                        && found.st_ino == inode
                    {
                        libc::unlink(path.as_ptr());
                    }
                    libc::_exit(0)
                }
                child => Ok(Self { child, order }),
            }
        }
    }
}

impl Drop for UnlinkHelper {
    fn drop(&mut self) {
        if self.order.write_all(&[0]).is_ok() {
            // SAFETY: no status is asked for.
            unsafe { libc::waitpid(self.child, std::ptr::null_mut(), 0) };
        }
    }
}
