//! The main thread's handle on breakpoints, and on the harts that hit them.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use super::breakpoints::{Breakpoints, epoch, new_epoch};
use super::vcpu::{self, Step};
use crate::arch::layout::KERNEL_BASE;
use crate::arch::paging::{AddressSpace, Unmapped};
use crate::events::{DebugEvent, VmEvent};
use crate::kvm::RegId;
use crate::machine::{CodePatches, Machine, Result};
use crate::sys::flush_icache;
use crate::vcpu::Shared;

/// How often to ask after a step that has hit no breakpoint yet.
pub const STEP_POLL: Duration = Duration::from_millis(50);

/// Where Linux is linked, and runs once it has turned paging on, unless it randomises its place.
const LINUX_TEXT: u64 = 0xffff_ffff_8000_0000;

/// Dropping it leaves guest code as it was, and no hart held.
pub struct Session {
    pub shared: Arc<Shared>,
    pub breakpoints: Arc<Breakpoints>,
    step: Cell<Option<Step>>,
}

pub fn unmapped(error: Unmapped) -> String {
    format!("{error}, on any hart; check the address, or wait until the guest has mapped it")
}

impl Session {
    /// `owner` is what those who are turned away meanwhile are told to wait for.
    pub fn open(machine: &mut Machine, owner: &'static str) -> Result<Self> {
        if let Some(other) = machine.code_patches() {
            return Err(other.in_use());
        }
        let shared = machine.shared.clone();
        let breakpoints = Arc::new(Breakpoints::new(owner, shared.ram.memory.clone()));
        machine.patches = Some(Arc::downgrade(&breakpoints) as _);
        let session = Self {
            shared,
            breakpoints,
            step: Cell::new(None),
        };
        session.enable_guest_debug()?;
        Ok(session)
    }

    /// Starts afresh on every vCPU. That is needed again after a reset or a roll-back.
    pub fn enable_guest_debug(&self) -> Result {
        let breakpoints = self.breakpoints.clone();
        self.step.take();
        self.shared.try_on_all(|it| vcpu::enable(it, breakpoints))?;
        new_epoch();
        Ok(())
    }

    /// An address space that maps `address`, that of `first` if it does, and the address within it.
    pub fn locate(&self, address: u64, first: usize) -> Result<(AddressSpace<'_>, u64)> {
        let space = |satp| AddressSpace::new(&self.shared.ram.memory, satp);
        let others = (0..self.shared.vcpus.len()).filter(|&hart| hart != first);
        let mut paging = false;
        for hart in [first].into_iter().chain(others) {
            let satp = self
                .shared
                .on_vcpu(hart, |vcpu| vcpu.register(RegId::SATP))?;
            if space(satp).translate(address).is_ok() {
                return Ok((space(satp), address));
            }
            paging |= satp >> 60 != 0;
        }
        // This lets a breakpoint on `start_kernel` be set before Linux's first instruction.
        let loaded = address.checked_sub(LINUX_TEXT).map(|at| KERNEL_BASE + at);
        match loaded {
            Some(loaded) if !paging && space(0).translate(loaded).is_ok() => Ok((space(0), loaded)),
            _ => Err(unmapped(Unmapped(address)).into()),
        }
    }

    /// Writes guest memory, which may be code.
    pub fn write(&self, address: u64, hart: usize, bytes: &[u8]) -> Result<()> {
        let (space, address) = self.locate(address, hart)?;
        space.write(address, bytes).map_err(unmapped)?;
        flush_icache();
        Ok(())
    }

    /// The hart and what it says, if the event is for this session and still true.
    pub fn debug_event<'a>(&self, event: &'a VmEvent) -> Option<(usize, &'a DebugEvent)> {
        match event {
            VmEvent::Debug {
                hart,
                epoch: then,
                event,
            } if *then == epoch() => Some((*hart, event)),
            _ => None,
        }
    }

    /// Holds every vCPU, ends any step, and removes every breakpoint. Hits that have not been heard
    /// yet are forgotten: those harts hit again if they are released into the same breakpoint.
    pub fn stop_all(&self) -> Result {
        let step = self.step.take();
        let held = self.shared.try_on_all(move |it| vcpu::hold(it, step));
        self.breakpoints.remove_all();
        new_epoch();
        Ok(held.map(drop)?)
    }

    pub fn release(&self, hart: usize) {
        drop(self.shared.vcpus[hart].post(|vcpu| vcpu.debug.held = false));
    }

    /// Starts one of the held vCPUs on a step, and tells whether it has to run for that. If so, the
    /// step is over when it reports a hit, or when [`Session::has_stepped`] says so.
    /// [`Session::stop_all`] ends it. With `enter`, entering a pending event counts as the step.
    pub fn step(&self, hart: usize, enter: bool) -> Result<bool> {
        let Some((step, ends)) = self
            .shared
            .on_vcpu(hart, move |it| vcpu::begin_step(it, enter))?
        else {
            return Ok(false);
        };
        self.step.set(Some(step));
        self.breakpoints.set(ends);
        self.release(hart);
        Ok(true)
    }

    /// Ask every [`STEP_POLL`]: a hart may stop, sleep or spin in its step, and never hit a breakpoint.
    pub fn has_stepped(&self) -> Result<bool> {
        let ask = |step: Step| {
            self.shared
                .on_vcpu(step.hart, move |it| vcpu::has_stepped(it, step))
        };
        Ok(self.step.get().map_or(Ok(true), ask)?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let step = self.step.take();
        self.breakpoints.remove_all();
        self.shared.on_all(move |it| vcpu::disable(it, step));
    }
}
