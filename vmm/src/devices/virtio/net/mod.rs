//! The network device (virtio 1.2, section 5.1).
//!
//! A tap understands virtio's header, so checksum and segmentation offloads pass through as
//! they are, in both directions.

mod tap;
mod thread;
mod translation;

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, VIRTIO_NET_F_GUEST_ECN, VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6, VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MRG_RXBUF, VIRTIO_NET_HDR_F_NEEDS_CSUM, VIRTIO_NET_HDR_GSO_ECN,
    VIRTIO_NET_HDR_GSO_NONE, VIRTIO_NET_HDR_GSO_TCPV4, VIRTIO_NET_HDR_GSO_TCPV6, virtio_net_hdr_v1,
};
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

pub use self::tap::{TapError, open as open_tap};
pub use self::thread::spawn;
use self::translation::Translation;
use super::buffers::Buffers;
use super::device::VirtioInterrupt;
use super::ring::Ring;
use super::{Device, DeviceInfo, Fault, Virtio, mask};
use crate::config::NetConfig;
use crate::memory::GuestRam;
use crate::sys::log::FaultLog;

/// The queue of frames for the guest.
const RECEIVE: usize = 0;
/// The queue of frames from the guest.
pub const TRANSMIT: usize = 1;

const HEADER: usize = size_of::<virtio_net_hdr_v1>();
const NUM_BUFFERS: usize = std::mem::offset_of!(virtio_net_hdr_v1, num_buffers);
/// The largest IPv6 packet, behind an Ethernet header and a VLAN tag.
const LARGEST: usize = HEADER + 18 + 40 + 65_535;
/// The frames moved each way in one turn, before the device's lock is let go.
const TURN: usize = 64;

const FEATURES: u64 = mask(&[
    VIRTIO_NET_F_MAC,
    VIRTIO_NET_F_MRG_RXBUF,
    VIRTIO_NET_F_CSUM,
    VIRTIO_NET_F_HOST_TSO4,
    VIRTIO_NET_F_HOST_TSO6,
    VIRTIO_NET_F_HOST_ECN,
    VIRTIO_NET_F_GUEST_CSUM,
    VIRTIO_NET_F_GUEST_TSO4,
    VIRTIO_NET_F_GUEST_TSO6,
    VIRTIO_NET_F_GUEST_ECN,
]);

pub struct Net {
    tap: File,
    /// Signalled by the guest when it has frames to send, and by us to get another turn.
    ioeventfd: Arc<EventFd>,
    address: [u8; 6],
    translation: Option<Translation>,
    merges: bool,
    /// The unfinished frames that the driver takes, as `TUN_F_*` flags.
    offloads: u32,
    /// The first `waiting` bytes are a frame for which the guest has no room yet.
    frame: Box<[u8]>,
    waiting: usize,
}

impl Net {
    /// `tap` may be any non-blocking descriptor that keeps frames apart.
    pub fn attach(
        tap: File,
        option: &NetConfig,
        memory: &GuestRam,
        interrupt: Arc<dyn VirtioInterrupt>,
    ) -> io::Result<Virtio<Self>> {
        let ioeventfd = Arc::new(EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?);
        let frame = vec![0; LARGEST].into();
        let net = Self {
            tap,
            ioeventfd,
            address: option.address(),
            translation: None,
            merges: false,
            offloads: 0,
            frame,
            waiting: 0,
        };
        let info = DeviceInfo {
            id: VIRTIO_ID_NET,
            features: FEATURES,
            queues: 2,
            config: option.address().into(),
        };
        let name = format!("the network on {:?}", option.tap);
        Ok(Virtio::new(name, info, net, memory, interrupt))
    }

    /// Sends the guest's frames. Returns whether it got to the end of them.
    fn transmit(&mut self, ring: &mut Ring, log: &FaultLog) -> Result<bool, Fault> {
        for _ in 0..TURN {
            if !ring.peek()? {
                return Ok(true);
            }
            let sent = match self.translation {
                Some(_) => self.send_translated(&mut ring.readable),
                None => ring.readable.transfer(usize::MAX, |spans, count| {
                    // SAFETY: `transfer` lends an array of `count` valid spans.
                    unsafe { libc::writev(self.tap.as_raw_fd(), spans, count) }
                }),
            };
            match sent {
                Err(error) if error.raw_os_error() == Some(libc::EIO) => {
                    log.report("dropped a frame, because the tap is down; raise it with ip link set NAME up");
                }
                Err(error) => log.report(format_args!("dropped a frame from the guest: {error}")),
                Ok(_) => {}
            }
            ring.complete(0)?;
        }
        Ok(false)
    }

    fn send_translated(&mut self, buffers: &mut Buffers) -> io::Result<usize> {
        if !(HEADER..=LARGEST).contains(&buffers.len()) {
            return Err(io::Error::other("it has an impossible length"));
        }
        let mut frame = vec![0; buffers.len()];
        buffers.read(&mut frame);
        (self.translation).take_if(|translation| translation.is_over(&frame[HEADER..]));
        translate(self.translation.as_ref(), &mut frame);
        self.tap.write(&frame)
    }

    /// Delivers the tap's frames. Returns whether it got to the end of them, or of the guest's
    /// buffers: then the guest will notify us of more.
    fn receive(&mut self, ring: &mut Ring, log: &FaultLog) -> Result<bool, Fault> {
        for _ in 0..TURN {
            if self.waiting == 0 {
                match self.tap.read(&mut self.frame) {
                    Ok(len @ HEADER..) if self.suit_header(log) => {
                        translate(self.translation.as_ref(), &mut self.frame[..len]);
                        self.waiting = len;
                    }
                    Ok(_) => continue,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                    Err(error) => {
                        log.report(format_args!("cannot read the tap: {error}"));
                        return Ok(true);
                    }
                }
            }
            if !self.deliver(ring, log)? {
                return Ok(true);
            }
            self.waiting = 0;
        }
        Ok(false)
    }

    /// Tells whether the driver takes a frame with this header (5.1.6.4.1). The tap may hold frames
    /// that were meant for an earlier driver, and it marks checksums as valid for any.
    fn suit_header(&mut self, log: &FaultLog) -> bool {
        let (flags, segments) = (u32::from(self.frame[0]), u32::from(self.frame[1]));
        let if_set = |bits, offload| if bits == 0 { 0 } else { offload };
        let needs = if_set(flags & VIRTIO_NET_HDR_F_NEEDS_CSUM, libc::TUN_F_CSUM)
            | if_set(segments & VIRTIO_NET_HDR_GSO_ECN, libc::TUN_F_TSO_ECN)
            | match segments & !VIRTIO_NET_HDR_GSO_ECN {
                VIRTIO_NET_HDR_GSO_NONE => 0,
                VIRTIO_NET_HDR_GSO_TCPV4 => libc::TUN_F_TSO4,
                VIRTIO_NET_HDR_GSO_TCPV6 => libc::TUN_F_TSO6,
                _ => u32::MAX,
            };
        if self.offloads & libc::TUN_F_CSUM == 0 {
            self.frame[0] = 0;
        }
        let suits = needs & !self.offloads == 0;
        if !suits {
            log.report("dropped a frame that needs an offload which the guest's driver lacks");
        }
        suits
    }

    /// Copies the waiting frame to the guest, unless it has to wait for more buffers.
    fn deliver(&mut self, ring: &mut Ring, log: &FaultLog) -> Result<bool, Fault> {
        self.frame[NUM_BUFFERS..HEADER].copy_from_slice(&1u16.to_le_bytes());
        let mut rest = &self.frame[..self.waiting];
        // The first buffer of a merged frame, whose header must be corrected at the end.
        let mut first = None;
        for count in 1..=if self.merges { ring.queue.size() } else { 1 } {
            if !ring.peek()? {
                ring.unstage();
                return Ok(false);
            }
            if count == 1 {
                if ring.writable.len() < HEADER {
                    return Err(Fault::Protocol(
                        "a receive buffer has no room for its header",
                    ));
                }
                if ring.writable.len() < rest.len() {
                    first = Some(ring.writable.clone());
                }
            }
            let copied = ring.writable.write(rest);
            rest = &rest[copied..];
            ring.stage(copied)?;
            if rest.is_empty() {
                if let Some(mut first) = first {
                    first.skip(NUM_BUFFERS);
                    first.write(&count.to_le_bytes());
                }
                return ring.publish().map(|()| true);
            }
        }
        ring.unstage();
        log.report("dropped a frame that is larger than the guest's buffers");
        Ok(true)
    }
}

/// `frame` starts with virtio's header.
fn translate(translation: Option<&Translation>, frame: &mut [u8]) {
    if let Some(translation) = translation {
        let is_summed = u32::from(frame[0]) & VIRTIO_NET_HDR_F_NEEDS_CSUM == 0;
        translation.apply(&mut frame[HEADER..], is_summed);
    }
}

impl Virtio<Net> {
    /// What a notification of [`TRANSMIT`] may signal instead of exiting.
    pub fn ioeventfd(&self) -> Arc<EventFd> {
        self.device.ioeventfd.clone()
    }
}

impl Device for Net {
    fn activate(&mut self, features: u64, log: &FaultLog) {
        let has = |bit: u32| features >> bit & 1 != 0;
        let flag = |bit, flag| flag * u32::from(has(bit) && has(VIRTIO_NET_F_GUEST_CSUM));
        self.merges = has(VIRTIO_NET_F_MRG_RXBUF);
        let segments = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        let ecn = flag(VIRTIO_NET_F_GUEST_ECN, libc::TUN_F_TSO_ECN) * u32::from(segments != 0);
        self.offloads = flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM) | segments | ecn;
        if let Err(error) = tap::set_offloads(&self.tap, self.offloads) {
            log.report(format_args!("cannot set the tap's offloads: {error}"));
        }
    }

    fn serve(&mut self, queue: usize, rings: &mut [Ring], log: &FaultLog) -> Result<(), Fault> {
        let sent = queue != TRANSMIT || self.transmit(&mut rings[TRANSMIT], log)?;
        // The host often answers within `writev`, and one interrupt then serves both ways.
        let received = self.receive(&mut rings[RECEIVE], log)?;
        if !(sent && received) {
            // It fails only if the count is about to overflow, and then it is readable anyway.
            let _ = self.ioeventfd.write(1);
        }
        Ok(())
    }

    fn reset(&mut self) {
        (self.waiting, self.translation) = (0, None);
    }

    fn stale_config(&self) -> Option<Vec<u8>> {
        Some(self.translation.as_ref()?.driver.into())
    }

    fn set_stale_config(&mut self, config: &[u8]) {
        let (driver, device) = (config.try_into().ok(), self.address);
        self.translation = driver.map(|driver| Translation { driver, device });
    }
}
