//! Gives a restored guest another MAC address while its driver still goes by the old one.
//!
//! Linux reads the address once, as it binds the driver, and virtio has no way to make it read
//! again. So the two addresses change places in every frame, in either direction: in the Ethernet
//! header, and where ARP, neighbour discovery and DHCP repeat them.

const ETHERTYPE: usize = 12;
const VLAN: u16 = 0x8100;
const STACKED_VLAN: u16 = 0x88a8;
const ARP: u16 = 0x0806;
const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;

/// The address that the driver goes by, and the device's own.
pub struct Translation {
    pub driver: [u8; 6],
    pub device: [u8; 6],
}

/// Where a packet repeats addresses, and where its checksum is, as offsets in the frame.
#[derive(Default)]
struct Fields {
    addresses: Vec<usize>,
    checksum: Option<usize>,
}

impl Translation {
    /// Whether a frame from the guest shows that it has taken up the device's address by itself.
    pub fn is_over(&self, frame: &[u8]) -> bool {
        frame.get(6..12) == Some(&self.device)
    }

    /// `is_summed` is false where the checksum has been left to an offload.
    pub fn apply(&self, frame: &mut [u8], is_summed: bool) {
        self.swap(frame, 0);
        self.swap(frame, 6);
        let fields = Fields::find(frame).unwrap_or_default();
        for at in fields.addresses {
            if let Some((old, new)) = self.swap(frame, at)
                && let Some(checksum) = fields.checksum.filter(|_| is_summed)
                && let Some(sum) = word(frame, checksum)
            {
                let sum = adjust(sum, old, new, at % 2 == 1);
                frame[checksum..][..2].copy_from_slice(&sum.to_be_bytes());
            }
        }
    }

    /// Returns the old and the new address, if either of ours is there.
    fn swap(&self, frame: &mut [u8], at: usize) -> Option<([u8; 6], [u8; 6])> {
        let field = frame.get_mut(at..)?.first_chunk_mut()?;
        let pairs = [(self.driver, self.device), (self.device, self.driver)];
        let (old, new) = pairs.into_iter().find(|(old, _)| old == field)?;
        *field = new;
        Some((old, new))
    }
}

impl Fields {
    fn find(frame: &[u8]) -> Option<Self> {
        let mut at = ETHERTYPE;
        while let VLAN | STACKED_VLAN = word(frame, at)? {
            at += 4;
        }
        let start = at + 2;
        match (word(frame, at)?, &frame[start..]) {
            // Ethernet and IPv4 addresses: the sender's, and the target's (RFC 826).
            (ARP, [_, _, _, _, 6, 4, ..]) => Some(Self {
                addresses: vec![start + 8, start + 18],
                checksum: None,
            }),
            // Only a packet's first fragment has the UDP header.
            (IPV4, [length, _, _, _, _, _, high, 0, _, UDP, ..]) if high & 0x1f == 0 => {
                Self::of_dhcp(frame, start + 4 * usize::from(length & 0xf))
            }
            (IPV6, [_, _, _, _, _, _, ICMPV6, ..]) => Self::of_discovery(frame, start + 40),
            _ => None,
        }
    }

    /// `chaddr`, and the end of the client identifier (RFC 2131, 2132 and 4361).
    fn of_dhcp(frame: &[u8], udp: usize) -> Option<Self> {
        let (67 | 68, 67 | 68) = (word(frame, udp)?, word(frame, udp + 2)?) else {
            return None;
        };
        let (mut addresses, mut at) = (vec![udp + 8 + 28], udp + 8 + 240);
        while let Some(&[code @ ..=254, length, ..]) = frame.get(at..) {
            at += if code == 0 {
                1
            } else {
                2 + usize::from(length)
            };
            addresses.extend((code == 61 && length > 6).then(|| at - 6));
        }
        Some(Self {
            addresses,
            // Zero means that the sender computed none.
            checksum: (word(frame, udp + 6)? != 0).then_some(udp + 6),
        })
    }

    /// The source and target link-layer address options (RFC 4861, section 4).
    fn of_discovery(frame: &[u8], icmp: usize) -> Option<Self> {
        let options = match frame.get(icmp)? {
            133 => 8,
            134 => 16,
            135 | 136 => 24,
            137 => 40,
            _ => return None,
        };
        let (mut addresses, mut at) = (Vec::new(), icmp + options);
        while let Some(&[kind, length @ 1..=255, ..]) = frame.get(at..) {
            addresses.extend(matches!(kind, 1 | 2).then_some(at + 2));
            at += 8 * usize::from(length);
        }
        Some(Self {
            addresses,
            checksum: Some(icmp + 2),
        })
    }
}

fn word(frame: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*frame.get(at..)?.first_chunk()?))
}

/// An Internet checksum after `old` has become `new` (RFC 1624).
fn adjust(checksum: u16, old: [u8; 6], new: [u8; 6], at_odd_offset: bool) -> u16 {
    let add = |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    };
    let sum = |address: [u8; 6]| {
        let words = address.as_chunks().0.iter().copied();
        let sum = words.map(u16::from_be_bytes).fold(0, add);
        if at_odd_offset { sum.swap_bytes() } else { sum }
    };
    match !add(add(!checksum, !sum(old)), sum(new)) {
        // The same number, which UDP does not take for "none".
        0 => u16::MAX,
        checksum => checksum,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SWAP: Translation = Translation {
        driver: [2, 0, 0, 0, 0, 2],
        device: [0x52, 0x54, 0xab, 0xcd, 0xef, 0x99],
    };

    /// A tagged DHCP request whose `siaddr`, `giaddr` and `chaddr` together spell the old address.
    fn request(address: [u8; 6]) -> Vec<u8> {
        let mut udp = [
            &[0, 68, 0, 67][..],
            &[0; 244],
            &[61, 7, 1],
            &address,
            &[255],
        ]
        .concat();
        udp[8 + 23] = 2;
        udp[8 + 28..][..6].copy_from_slice(&address);
        let words = udp.as_chunks().0.iter().copied().map(u16::from_be_bytes);
        let sum = words.map(u32::from).sum::<u32>() % 0xffff;
        udp[6..8].copy_from_slice(&(!sum).to_be_bytes()[2..]);
        let ip = [&[0x45][..], &[0; 8], &[UDP], &[0; 10]].concat();
        [&[255; 6][..], &address, &[0x81, 0, 0, 5, 8, 0], &ip, &udp].concat()
    }

    #[test]
    fn only_addresses_change_and_the_checksum_follows() {
        let mut frame = request(SWAP.driver);
        for expected in [SWAP.device, SWAP.driver] {
            SWAP.apply(&mut frame, true);
            assert_eq!(frame, request(expected));
        }
        (0..frame.len()).for_each(|length| SWAP.apply(&mut frame.clone()[..length], true));
    }
}
