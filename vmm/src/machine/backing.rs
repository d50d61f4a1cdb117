//! A restored VM whose RAM is still mapped from its snapshot file.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::{Machine, Result};
use crate::devices::WriteCheck;
use crate::memory::backing::Backing;
use crate::memory::pages::Pages;
use crate::memory::{image, lease};

impl Machine {
    /// Guest RAM, for any thread to read while the VM stays paused.
    pub fn pages(&self) -> Pages {
        Pages {
            memory: self.shared.ram.memory.clone(),
            backing: self.backing.as_ref().map(|backing| backing.file.clone()),
        }
    }

    /// From now on, a writer of the file stops the vCPUs and the disks, and wakes the main loop.
    pub fn map_backing(&mut self, backing: Backing, extents: &[Range<u64>]) -> io::Result<()> {
        let (shared, backing) = (&self.shared, Arc::new(backing));
        backing.map(&shared.ram, extents, shared.events.as_raw_fd())?;
        self.backing = Some(backing.clone());
        let leases = backing.clone();
        shared.try_on_all(move |vcpu| leases.vcpus[vcpu.index].attach())?;
        // A write from guest memory could wait in the kernel until the file has changed.
        let check: WriteCheck = Arc::new(move || backing.main.is_unchallenged());
        shared.devices.check_writes(Some(&check));
        Ok(())
    }

    /// Gives up the file of a paused VM, once `copy_out` has made all of RAM anonymous. If a writer
    /// has got in first, this fails and ends the VM.
    pub fn release_backing(&mut self, copy_out: impl FnOnce() -> io::Result<()>) -> Result {
        let released = self
            .backing
            .as_ref()
            .map_or(Ok(()), |backing| backing.release(copy_out));
        self.end_on_error(released.map_err(Into::into))?;
        self.backing = None;
        self.shared.devices.check_writes(None);
        lease::clear_wanted();
        Ok(())
    }

    /// Makes way for a writer of the file, if one has come. The guest sees only a pause. Tells
    /// whether RAM is still what the guest left there; if not, the VM is ending.
    pub fn secure_memory(&mut self) -> bool {
        !lease::is_wanted() || !self.status.is_ending() && self.copy_out().is_ok()
    }

    fn copy_out(&mut self) -> Result {
        let (was_held, ram, pages) = (self.status.held, self.shared.ram.clone(), self.pages());
        self.set_held(true)?;
        self.release_backing(|| {
            let used = pages.candidates()?;
            image::chunks(&ram).try_for_each(|chunk| image::make_anonymous(&ram, &chunk, &used))
        })?;
        self.set_held(was_held)
    }
}
