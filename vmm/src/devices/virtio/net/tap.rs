//! The host's end of a network device: a tap interface that exchanges virtio headers.

use std::ffi::{CString, c_int};
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::str::FromStr;
use std::sync::LazyLock;

use super::HEADER;

/// The value of `--net`.
#[derive(Clone, Debug, PartialEq)]
pub struct NetOption {
    /// The name of the tap interface.
    pub tap: String,
    /// The guest's address, if the user chose one.
    pub mac: Option<[u8; 6]>,
}

impl FromStr for NetOption {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "the form is tap=NAME[,mac=52:54:00:12:34:56]";
        let (mut tap, mut mac) = (None, None);
        for field in text.split(',') {
            let (key, value) = field.split_once('=').ok_or(FORM)?;
            match key.trim().to_ascii_lowercase().as_str() {
                "tap" if tap.is_none() => tap = Some(value.trim().to_owned()),
                "mac" if mac.is_none() => mac = Some(parse_mac(value.trim())?),
                _ => return Err(FORM.into()),
            }
        }
        let tap = tap.ok_or(FORM)?;
        if !(1..libc::IFNAMSIZ).contains(&tap.len()) {
            return Err("an interface's name has 1 to 15 bytes".into());
        }
        Ok(Self { tap, mac })
    }
}

fn parse_mac(text: &str) -> Result<[u8; 6], &'static str> {
    let bytes: Option<Vec<u8>> = text
        .split([':', '-'])
        .map(|byte| u8::from_str_radix(byte, 16).ok())
        .collect();
    match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
        Some(mac) if mac[0] & 1 != 0 || mac == [0; 6] => {
            Err("a multicast or zero MAC address cannot be an interface's; start it with 52:54")
        }
        Some(mac) => Ok(mac),
        None => Err("a MAC address is six hexadecimal bytes, as in 52:54:00:12:34:56"),
    }
}

impl NetOption {
    /// The guest's address. The default is the same at each run, and differs between taps and
    /// between hosts, which may share a bridge.
    pub fn address(&self) -> [u8; 6] {
        // Read once, as the device is attached: a snapshot asks again from inside the sandbox.
        static HOST: LazyLock<Vec<u8>> =
            LazyLock::new(|| std::fs::read("/proc/sys/kernel/hostname").unwrap_or_default());
        self.mac.unwrap_or_else(|| {
            let mut hash = flate2::Crc::new();
            hash.update(&HOST);
            hash.update(self.tap.as_bytes());
            let [a, b, c, d] = hash.sum().to_le_bytes();
            [0x52, 0x54, a, b, c, d]
        })
    }
}

/// Why a tap cannot be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it all")]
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
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe {
        libc::ioctl(
            tap.as_raw_fd(),
            libc::TUNSETOFFLOAD,
            libc::c_ulong::from(flags),
        )
    })
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(())
    }
}
