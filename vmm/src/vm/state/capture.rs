//! A snapshot in memory, for going back inside a running VM.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use vm_memory::{Bytes, GuestAddress};

use crate::layout::RAM_BASE;
use crate::snapshot::pages::PAGE;
use crate::snapshot::{self, State};
use crate::vm::Error;
use crate::vm::machine::Machine;

pub struct Capture {
    state: Arc<State>,
    /// The pages that are not zero, by their offset in RAM.
    pages: BTreeMap<u64, Box<[u8]>>,
}

impl Machine<'_> {
    /// Pauses the VM, and copies it. That takes as much memory as the guest has used.
    pub fn capture(&mut self) -> Result<Capture, Error> {
        let mut state = self.save()?;
        let disks = snapshot::stamp_disks(self.shared.devices.disks());
        state.shape.disks = disks.map_err(|error| Error::Host("flush a disk", error))?;
        let mut pages = BTreeMap::new();
        self.for_each_page(|offset, page| {
            pages.insert(offset, page.into());
            Ok(())
        })?;
        Ok(Capture {
            state: Arc::new(state),
            pages,
        })
    }

    /// Returns the VM to a capture, and leaves it paused, on new vCPUs as after a reset. It is
    /// refused, with nothing changed, once the guest has written to a disk.
    pub fn roll_back(&mut self, capture: &Capture) -> Result<(), Error> {
        self.pause()?;
        let disks = self.shared.devices.disks();
        snapshot::stamp_disks(disks).map_err(|error| Error::Host("flush a disk", error))?;
        capture.state.shape.check_disks(disks)?;
        self.rebuild(|_, _, _| Ok(()))?;

        let memory = &self.shared.ram.memory;
        let write = |offset, page: &[u8]| {
            (memory.write_slice(page, GuestAddress(RAM_BASE + offset))).map_err(io::Error::other)
        };
        // Pages that are as they were are left alone, and so is an emulator's code for them.
        let mut due: BTreeMap<_, &[u8]> = (capture.pages.iter())
            .map(|(&offset, page)| (offset, &**page))
            .collect();
        self.for_each_page(|offset, page| match due.remove(&offset) {
            Some(saved) if saved == page => Ok(()),
            saved => write(offset, saved.unwrap_or(&[0; PAGE])),
        })?;
        (due.into_iter())
            .try_for_each(|(offset, page)| write(offset, page))
            .map_err(|error| Error::Host("write guest memory", error))?;
        self.put_back(&capture.state)
    }

    fn for_each_page(
        &self,
        mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<(), Error> {
        let visit_run = |start: u64, run: &[u8]| {
            let mut pages = (start..).step_by(PAGE).zip(run.chunks(PAGE));
            pages.try_for_each(|(offset, page)| visit(offset, page))
        };
        (self.pages().for_each_run(&mut |_, _| Ok(()), visit_run))
            .map_err(|error| Error::Host("copy guest memory", error))
    }
}
