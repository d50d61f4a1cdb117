//! A network device, and how `--net` names it.

use std::str::FromStr;
use std::sync::LazyLock;

/// The value of `--net`.
#[derive(Clone, Debug, PartialEq)]
pub struct NetConfig {
    pub tap: String,
    /// The guest's address, if the user chose one.
    pub mac: Option<[u8; 6]>,
}

impl FromStr for NetConfig {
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

impl NetConfig {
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
