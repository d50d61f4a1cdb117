//! A device's interrupt line, to whichever controller the VM has.

use std::sync::Arc;

use super::plic::Plic;

/// How interrupts reach the guest. An implementation stays valid across reboots.
pub trait Interrupts: Send + Sync {
    /// Drives a wired input of KVM's APLIC.
    fn set_line(&self, irq: u32, level: bool);
    /// Drives a hart's supervisor external interrupt, for our PLIC.
    fn set_external(&self, hart: usize, level: bool);
}

#[derive(Clone)]
pub enum Controller {
    Aplic(Arc<dyn Interrupts>),
    Plic(Arc<Plic>),
}

/// A level-triggered line, which passes on only its changes.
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
    pub fn set(&mut self, level: bool) {
        if std::mem::replace(&mut self.level, level) != level {
            match &self.controller {
                Controller::Aplic(interrupts) => interrupts.set_line(self.irq, level),
                Controller::Plic(plic) => plic.set_line(self.irq, level),
            }
        }
    }
}
