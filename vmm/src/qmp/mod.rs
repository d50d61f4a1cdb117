//! The QEMU Machine Protocol: the control socket's wire format, both of its ends, and our commands.

mod client;
mod commands;
mod connection;
mod framing;
mod jobs;
mod message;
mod monitor;
pub mod schema;
mod server;

pub use self::client::{Client, ClientError};
pub use self::framing::Framer;
pub use self::message::{Command, Error, version};
pub use self::monitor::Monitor;
pub use self::server::{Caller, Request, Server};
