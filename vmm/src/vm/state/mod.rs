//! Saving a paused [`Machine`] and putting it back, for a file or for a [`Capture`] in memory.

mod backing;
mod capture;
mod generation;
pub mod lease;

use std::path::Path;
use std::sync::Arc;

pub use backing::{Backing, Origin};
pub use capture::{Capture, HostMemory};

use super::Error;
use super::debug::flush_instruction_caches;
use super::hart::saved::{REPLAY_CODE, REPLAY_OFFSET};
use super::hart::{Hart, Reply};
use super::kvm::RegId;
use super::machine::Machine;
use crate::snapshot::pages::Pages;
use crate::snapshot::{self, Processor, Shape, State};

impl Machine<'_> {
    /// Fails if the guest may have state that KVM does not show.
    pub fn check_saveable(&self) -> Result<(), Error> {
        // KVM serves that PMU's calls itself and counts none of them.
        match self.instance.get().has_kvm_pmu && !self.shared.is_bridged() {
            true => Err(Error::KvmPmu),
            false => Ok(()),
        }
    }

    /// Pauses the VM, and returns all of it but its RAM and the stamps of its disks.
    pub fn save(&mut self) -> Result<State, Error> {
        self.check_saveable()?;
        self.pause()?;
        // First, as a hart that turns out to have restarted loses its events and its IMSIC.
        let harts: Vec<_> =
            (self.shared.on_all(Hart::save).into_iter()).collect::<Result<_, _>>()?;
        let instance = self.instance.get();
        let aia = instance.aia.as_ref().map(|aia| aia.save(harts.len()));
        Ok(State {
            shape: Shape::of(self.options, aia.is_some(), instance.has_kvm_pmu),
            processor: Processor::of(&instance.platform),
            time: self.paused_at.unwrap_or_default(),
            harts,
            aia: aia.transpose()?,
            devices: self.shared.devices.save(),
            sse: self.shared.sse.save(),
        })
    }

    /// Guest RAM, for any thread to read while the VM stays paused.
    pub fn pages(&self) -> Pages {
        Pages {
            memory: self.shared.ram.memory.clone(),
            backing: self.backing.as_ref().map(Backing::file),
        }
    }

    /// Makes a VM that has been started paused, and has never run, into the one in a file.
    pub fn restore(&mut self, origin: Origin) -> Result<(), Error> {
        let path = origin.path.clone();
        blame(&path, self.restore_from(origin))?;
        if self.options.paused {
            Ok(())
        } else {
            self.resume()
        }
    }

    fn restore_from(&mut self, origin: Origin) -> Result<(), Error> {
        let (state, backing) = origin.map(&self.shared.ram)?;
        let host = Processor::of(&self.instance.get().platform);
        state.processor.check_fit(&host)?;
        let instance = self.instance.get();
        if !instance.has_kvm_pmu && !self.options.disables("kvm-pmu") {
            let what = "it lacks Sscofpmf, and so the PMU that KVM gave the guest";
            return Err(snapshot::Error::Unfit(what.into()).into());
        }
        let is_blind = instance.aia.is_some() && !self.shared.is_bridged();
        if instance.starts_lose_scounteren && is_blind && !self.options.runs_built_in() {
            let polls = self.shared.on_all(Hart::poll_for_starts).into_iter();
            (polls.collect::<Result<(), _>>())
                .map_err(|error| Error::Host("make a timer", error))?;
        }
        state.shape.check_disks(self.shared.devices.disks())?;
        self.boot.kernel.expect_used_memory();
        if let Some(backing) = backing {
            self.watch_file(backing)?;
        }
        let state = Arc::new(state);
        self.put_back(&state)?;
        self.begin_generation(&state)
    }

    /// Gives a saved state to a paused VM with a new instance, whose RAM is as it was.
    fn put_back(&mut self, state: &Arc<State>) -> Result<(), Error> {
        let (instance, shared) = (self.instance.get(), &self.shared);
        (shared.devices.restore(&state.devices)).map_err(snapshot::Error::from)?;
        (shared.sse.restore(&state.sse)).map_err(snapshot::Error::from)?;
        if let Some((aia, saved)) = instance.aia.as_ref().zip(state.aia.as_ref()) {
            aia.restore(saved)?;
        }

        instance.show_spare_page(&shared.ram)?;
        // SAFETY: the page is ours and no hart is running, so the code's place is ours to write.
        unsafe {
            let place = shared.ram.spare_page().add(REPLAY_OFFSET);
            place.cast::<[u32; 3]>().write_volatile(REPLAY_CODE);
        }
        flush_instruction_caches();

        let (time, has_sstc) = (state.time, instance.platform.isa.contains(&"sstc"));
        self.paused_at = Some(time);
        self.shared.on_hart(0, move |hart| {
            hart.registers.settled()?.set(RegId::TIME, time)
        })?;
        let restore = |link: &super::hart::Link| {
            let state = state.clone();
            link.post(move |hart| hart.restore(&state.harts[hart.index], has_sstc))
        };
        let replies: Vec<_> = self.shared.links().iter().map(restore).collect();
        replies.into_iter().try_for_each(Reply::wait)
    }
}

/// Names the file in an error that is about a snapshot.
fn blame<T>(path: &Path, result: Result<T, Error>) -> Result<T, Error> {
    result.map_err(|error| match error {
        Error::Saved(problem) => Error::Restore(path.into(), problem),
        other => other,
    })
}
