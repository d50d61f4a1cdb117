//! The host's end of a network device: a tap interface that exchanges virtio headers.

use std::ffi::{CString, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;

use super::HEADER;
use crate::sys::check;

/// Why a tap cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TapError {
    #[error(
        "there is no such interface; create it with: sudo ip tuntap add NAME mode tap user $USER"
    )]
    Missing,
    #[error("cannot open /dev/net/tun: {0}; load the tun module, and allow access to that file")]
    Driver(io::Error),
    #[error("another process is using it; give each VM a tap of its own")]
    InUse,
    #[error(
        "it belongs to another user; create it with: sudo ip tuntap add NAME mode tap user $USER"
    )]
    NotOurs,
    #[error(
        "it is not a single-queue tap; create one with: sudo ip tuntap add NAME mode tap user $USER"
    )]
    NotTap,
    #[error("{0}")]
    Io(#[from] io::Error),
}

pub fn open(name: &str) -> Result<File, TapError> {
    let name = CString::new(name).map_err(|_| TapError::Missing)?;
    // For root, the kernel would create a misspelt tap, and the guest would talk to nothing.
    // SAFETY: the pointer is to a live C string.
    if unsafe { libc::if_nametoindex(name.as_ptr()) } == 0 {
        return Err(TapError::Missing);
    }
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let tap = options.open("/dev/net/tun").map_err(TapError::Driver)?;

    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.as_bytes()) {
        *to = libc::c_char::from_ne_bytes([*from]);
    }
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    request.ifr_ifru.ifru_flags = flags.try_into().unwrap_or_default();
    // SAFETY: TUNSETIFF reads and writes one `ifreq`.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }).map_err(
        |error| match error.raw_os_error() {
            Some(libc::EBUSY) => TapError::InUse,
            Some(libc::EPERM) => TapError::NotOurs,
            Some(libc::EINVAL) => TapError::NotTap,
            _ => error.into(),
        },
    )?;
    let header = c_int::try_from(HEADER).unwrap_or_default();
    // SAFETY: TUNSETVNETHDRSZ reads one `int`.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header) })?;
    // A persistent tap keeps the offloads of its last user.
    set_offloads(&tap, 0)?;
    Ok(tap)
}

/// Tells the host which unfinished frames the guest accepts, as `TUN_F_*` flags.
pub fn set_offloads(tap: &File, flags: u32) -> io::Result<()> {
    let flags = libc::c_ulong::from(flags);
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, flags) })
}
