//! `--gdb`: gdb's remote protocol, served from the event loop to one client at a time.

mod arch;
mod client;
mod monitor;
mod target;
mod wire;

use std::os::fd::{AsRawFd, RawFd};
use std::time::Instant;

use super::Control;
use crate::log;
use crate::qmp::Socket;
use crate::vm::reports::Report;
use client::{Client, Parting};
use wire::Listener;

pub struct Gdb {
    listener: Listener,
    client: Option<Client>,
    /// There may be more to accept or to read, of which no edge will tell.
    busy: bool,
}

impl Gdb {
    pub fn new(socket: Socket) -> std::io::Result<Box<Self>> {
        Ok(Box::new(Self {
            listener: Listener::new(socket)?,
            client: None,
            busy: false,
        }))
    }

    /// To be watched for edges.
    pub fn descriptor(&self) -> RawFd {
        self.listener.as_raw_fd()
    }

    /// When it wants a turn although nothing has arrived.
    pub fn deadline(&self) -> Option<Instant> {
        let poke = || self.client.as_ref()?.deadline();
        self.busy.then(Instant::now).or_else(poke)
    }
}

impl Control<'_> {
    pub(super) fn serve_gdb(&mut self) {
        let Some(gdb) = &mut self.gdb else { return };
        if self.writing.is_some() {
            // gdb waits until the snapshot or dump is written. The end of that brings a turn.
            gdb.busy = false;
            return;
        }
        let newcomer = gdb.listener.accept();
        let read = self.with_gdb(Client::serve);
        let busy = newcomer.is_some() || read.unwrap_or(false);
        let client = newcomer.and_then(|wire| {
            let refused = |error| log::warn(format_args!("turned gdb away: {error}"));
            Client::attach(self, wire).map_err(refused).ok()
        });
        if let Some(gdb) = &mut self.gdb {
            gdb.busy = busy;
            gdb.client = gdb.client.take().or(client);
        }
    }

    /// Tells whether gdb has taken the report, which the loop must then leave alone.
    pub(super) fn tell_gdb(&mut self, report: &Report) -> bool {
        let taken = self.with_gdb(|client, control| client.hear(control, report));
        taken.unwrap_or(false)
    }

    /// Whether gdb shows the guest as stopped, so that nobody else may resume it.
    pub(super) fn gdb_has_stopped(&self) -> bool {
        let client = self.gdb.as_ref().and_then(|gdb| gdb.client.as_ref());
        client.is_some_and(Client::is_stopped)
    }

    pub(super) fn dismiss_gdb(&mut self, status: u8) {
        if let Some(client) = self.gdb.take().and_then(|gdb| gdb.client) {
            client.dismiss(status);
        }
    }

    /// Lends the client out, and sees it off if that ends in its parting.
    fn with_gdb<T>(
        &mut self,
        work: impl FnOnce(&mut Client, &mut Self) -> Result<T, Parting>,
    ) -> Option<T> {
        let mut client = self.gdb.as_mut()?.client.take()?;
        match work(&mut client, self) {
            Ok(result) => {
                self.gdb.as_mut()?.client = Some(client);
                Some(result)
            }
            Err(parting) => {
                client.part(self, parting);
                None
            }
        }
    }
}
