//! The QEMU Machine Protocol: the control socket's wire format, both of its ends, and the
//! arguments and replies of our commands. What the commands do is in `vm::control`.

mod client;
mod connection;
pub mod exact;
pub mod files;
mod framing;
mod janitor;
mod message;
pub mod schema;
mod server;
mod socket;
pub mod tools;

pub use client::{Client, ClientError};
pub use framing::Framer;
pub use message::{Command, Error, version};
pub use server::{Caller, Request, Server};
pub use socket::{BindError, Socket};
