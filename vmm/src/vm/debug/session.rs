//! The main thread's handle on breakpoints, and on the harts that hit them.

use std::sync::Arc;
use std::time::Duration;

use super::breakpoints::flush_instruction_caches;
use super::{Error, News};
use crate::layout::KERNEL_BASE;
use crate::paging::{AddressSpace, Unmapped};
use crate::vm::hart::Hart;
use crate::vm::kvm::RegId;
use crate::vm::machine::Machine;
use crate::vm::reports::Report;
use crate::vm::shared::Shared;

/// How often to ask after a step that has hit no breakpoint yet.
pub const POKE: Duration = Duration::from_millis(50);

/// Where Linux is linked, and runs once it has turned paging on, unless it randomises its place.
const LINUX_TEXT: u64 = 0xffff_ffff_8000_0000;

/// Dropping it leaves guest code as it was, and no hart held.
pub struct Session {
    pub shared: Arc<Shared>,
}

impl Session {
    /// `owner` is what those who are turned away meanwhile are told to wait for.
    pub fn open(machine: &Machine, owner: &'static str) -> Result<Self, Error> {
        let shared = machine.shared.clone();
        shared.breakpoints.take(owner)?;
        let session = Self { shared };
        session.engage()?;
        Ok(session)
    }

    /// Starts afresh on every hart. That is needed again after a reset or a roll-back.
    pub fn engage(&self) -> Result<(), Error> {
        let results = self.shared.on_all(Hart::engage);
        self.shared.breakpoints.new_epoch();
        Ok(results.into_iter().collect::<Result<(), _>>()?)
    }

    /// An address space that maps `address`, that of `first` if it does, and the address within it.
    pub fn locate(&self, address: u64, first: usize) -> Result<(AddressSpace<'_>, u64), Error> {
        let space = |satp| AddressSpace::new(&self.shared.ram.memory, satp);
        let others = (0..self.shared.links().len()).filter(|&hart| hart != first);
        let mut paging = false;
        for hart in [first].into_iter().chain(others) {
            let satp = self
                .shared
                .on_hart(hart, |hart| hart.register(RegId::SATP))?;
            if space(satp).translate(address).is_ok() {
                return Ok((space(satp), address));
            }
            paging |= satp >> 60 != 0;
        }
        // This lets a breakpoint on `start_kernel` be set before Linux's first instruction.
        let loaded = address.checked_sub(LINUX_TEXT).map(|at| KERNEL_BASE + at);
        match loaded {
            Some(loaded) if !paging && space(0).translate(loaded).is_ok() => Ok((space(0), loaded)),
            _ => Err(Unmapped(address).into()),
        }
    }

    /// Writes guest memory, which may be code.
    pub fn write(&self, address: u64, hart: usize, bytes: &[u8]) -> Result<(), Error> {
        let (space, address) = self.locate(address, hart)?;
        space.write(address, bytes)?;
        flush_instruction_caches();
        Ok(())
    }

    /// Puts breakpoints at these physical addresses, and nowhere else.
    pub fn arm(&self, physical: impl IntoIterator<Item = u64>) {
        self.shared.breakpoints.set(&physical.into_iter().collect());
    }

    pub fn lift(&self, physical: u64) {
        self.shared.breakpoints.lift(physical);
    }

    /// Lifts every breakpoint, and allows snapshots until [`Session::wake`].
    pub fn rest(&self) {
        self.shared.breakpoints.rest();
    }

    pub fn wake(&self) {
        self.shared.breakpoints.wake();
    }

    /// The hart and its news, if the report is for this session and still true.
    pub fn news<'a>(&self, report: &'a Report) -> Option<(usize, &'a News)> {
        match report {
            Report::Debug { hart, epoch, news } if *epoch == self.shared.breakpoints.epoch() => {
                Some((*hart, news))
            }
            _ => None,
        }
    }

    /// Holds every hart, ends any step, and lifts every breakpoint. Hits that have not been heard
    /// yet are forgotten: those harts hit again if they are released into the same breakpoint.
    pub fn gather(&self) -> Result<(), Error> {
        let results = self.shared.on_all(Hart::hold);
        self.shared.breakpoints.lift_all();
        self.shared.breakpoints.new_epoch();
        Ok(results.into_iter().collect::<Result<(), _>>()?)
    }

    pub fn release(&self, hart: usize) {
        drop(self.shared.link(hart).post(Hart::release));
    }

    /// Starts one of the gathered harts on a step, and tells whether it has to run for that. If
    /// so, the step is over when it reports a hit, or when [`Session::has_stepped`] says so.
    /// [`Session::gather`] ends it. With `enter`, entering a pending event counts as the step.
    pub fn step(&self, hart: usize, enter: bool) -> Result<bool, Error> {
        let Some(ends) = self
            .shared
            .on_hart(hart, move |hart| hart.begin_step(enter))?
        else {
            return Ok(false);
        };
        self.arm(ends);
        self.release(hart);
        Ok(true)
    }

    /// Ask every [`POKE`]: a hart may stop, sleep or spin in its step, and never hit a breakpoint.
    pub fn has_stepped(&self, hart: usize) -> Result<bool, Error> {
        Ok(self.shared.on_hart(hart, Hart::has_stepped)?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.shared.breakpoints.give_back();
        for link in self.shared.links() {
            drop(link.post(Hart::disengage));
        }
    }
}
