//! A device's interrupt: a wire to whichever controller the VM has, or an MSI.

use std::sync::Arc;

use super::plic::Plic;

/// How interrupts reach the guest. An implementation stays valid across reboots.
pub trait IrqChip: Send + Sync {
    /// Drives a wired input of KVM's APLIC.
    fn set_line(&self, irq: u32, level: bool);

    /// Drives a hart's supervisor external interrupt, for our PLIC.
    fn set_external(&self, hart: usize, level: bool);

    /// Stores `data` at the `address` of an IMSIC.
    fn signal_msi(&self, address: u64, data: u32);

    /// The bits that the guest has stored to the acknowledgement register at `address` since the
    /// last call, in coalesced stores that never reached the bus.
    fn take_acks(&self, address: u64) -> u32;
}

#[derive(Clone)]
pub enum Route {
    Aplic(Arc<dyn IrqChip>, u32),
    Plic(Arc<Plic>, u32),
    /// An address and its data.
    Msi(Arc<dyn IrqChip>, u64, u32),
}

/// It passes on only its changes.
pub struct Interrupt {
    route: Route,
    level: bool,
}

impl Interrupt {
    pub fn new(route: Route) -> Self {
        Self {
            route,
            level: false,
        }
    }

    /// An MSI is sent as the level rises.
    pub fn set(&mut self, level: bool) {
        match &self.route {
            _ if std::mem::replace(&mut self.level, level) == level => {}
            Route::Aplic(chip, irq) => chip.set_line(*irq, level),
            Route::Plic(plic, irq) => plic.set_line(*irq, level),
            Route::Msi(chip, address, data) if level => chip.signal_msi(*address, *data),
            Route::Msi(..) => {}
        }
    }

    /// Follows a device's interrupt status, of which `fresh` are the bits just set.
    ///
    /// With the AIA this is an edge. The guest then neither has to ask for a retrigger after each
    /// interrupt, nor to exit in order to acknowledge it.
    pub fn follow(&mut self, status: u32, fresh: u32) {
        if let Route::Plic(..) = self.route {
            self.set(status != 0);
        } else if fresh != 0 {
            self.set(true);
            self.set(false);
        }
    }

    /// See [`IrqChip::take_acks`]. Only an edge can do without prompt acknowledgements.
    pub fn take_acks(&self, address: u64) -> u32 {
        match &self.route {
            Route::Aplic(chip, _) => chip.take_acks(address),
            Route::Plic(..) | Route::Msi(..) => 0,
        }
    }
}
