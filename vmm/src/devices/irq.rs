//! A device's interrupt line, to whichever controller the VM has.

use std::sync::Arc;

use super::plic::Plic;

/// How interrupts reach the guest. An implementation stays valid across reboots.
pub trait Interrupts: Send + Sync {
    /// Drives a wired input of KVM's APLIC.
    fn set_line(&self, irq: u32, level: bool);
    /// Drives a hart's supervisor external interrupt, for our PLIC.
    fn set_external(&self, hart: usize, level: bool);
    /// The bits that the guest has written to the InterruptACK register of the virtio device on
    /// `irq` since the last call, in stores that never reached the bus.
    fn take_acks(&self, irq: u32) -> u32;
}

#[derive(Clone)]
pub enum Controller {
    Aplic(Arc<dyn Interrupts>),
    Plic(Arc<Plic>),
}

/// A line, which passes on only its changes.
pub struct Line {
    controller: Controller,
    irq: u32,
    level: bool,
}

impl Controller {
    pub fn line(&self, irq: u32) -> Line {
        Line {
            controller: self.clone(),
            irq,
            level: false,
        }
    }
}

impl Line {
    /// Follows a virtio device's interrupt status, of which `fresh` are the bits just set.
    ///
    /// On the APLIC these lines are edge-triggered. The guest then neither has to ask for a
    /// retrigger after each interrupt, nor to exit in order to acknowledge it.
    pub fn follow(&mut self, status: u32, fresh: u32) {
        match self.controller {
            Controller::Plic(_) => self.set(status != 0),
            Controller::Aplic(_) if fresh != 0 => {
                self.set(true);
                self.set(false);
            }
            Controller::Aplic(_) => {}
        }
    }

    /// See [`Interrupts::take_acks`].
    pub fn take_acks(&self) -> u32 {
        match &self.controller {
            Controller::Aplic(interrupts) => interrupts.take_acks(self.irq),
            Controller::Plic(_) => 0,
        }
    }

    pub fn set(&mut self, level: bool) {
        if std::mem::replace(&mut self.level, level) != level {
            match &self.controller {
                Controller::Aplic(interrupts) => interrupts.set_line(self.irq, level),
                Controller::Plic(plic) => plic.set_line(self.irq, level),
            }
        }
    }
}
