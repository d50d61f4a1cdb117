//! A tap in a network namespace of the test's own, which leaves the host's network alone.

use std::net::{TcpListener, TcpStream};

use super::on_host;
use crate::{eventually, patience};

pub const TAP: &str = "tap0";
pub const HOST_ADDRESS: &str = "192.0.2.1";
pub const GUEST_ADDRESS: &str = "192.0.2.2";

/// The host's end of a guest's network.
pub struct Network(TcpListener);

impl Network {
    /// Moves this thread, and what it starts from now on, to the new network. It needs root.
    pub fn enter() -> Self {
        // SAFETY: unshare touches no memory.
        let result = unsafe { libc::unshare(libc::CLONE_NEWNET) };
        assert_eq!(result, 0, "this needs root");
        on_host(&format!(
            "ip tuntap add {TAP} mode tap; ip addr add {HOST_ADDRESS}/24 dev {TAP}; ip link set {TAP} up"
        ));
        let listener = TcpListener::bind((HOST_ADDRESS, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    /// The command that configures the guest's interface.
    pub fn join(&self) -> String {
        format!("ip addr add {GUEST_ADDRESS}/24 dev eth0 && ip link set eth0 up")
    }

    /// The command that runs `program` in the guest with a connection to us as its streams.
    pub fn call(&self, program: &str) -> String {
        let port = self.0.local_addr().unwrap().port();
        format!("nc {HOST_ADDRESS} {port} -e /bin/busybox {program}")
    }

    /// Waits for the guest to call.
    #[track_caller]
    pub fn accept(&self) -> TcpStream {
        let mut accepted = None;
        eventually("the guest connects", || {
            accepted = self.0.accept().ok();
            accepted.is_some()
        });
        let (stream, _) = accepted.unwrap();
        stream.set_read_timeout(Some(patience())).unwrap();
        stream.set_write_timeout(Some(patience())).unwrap();
        stream
    }
}
