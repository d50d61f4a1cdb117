//! The VM as the main thread sees it. [`build`] puts it together, and `lifecycle.rs` owns its run state.

mod backing;
mod builder;
mod irq_chip;
pub mod job;
mod lifecycle;
mod obstacles;
mod status;
mod threads;

use std::sync::{Arc, Weak};

use kvm_ioctls::Kvm;

pub use self::builder::{Built, build};
use self::irq_chip::KvmIrqChip;
pub use self::status::{Busy, ExitReason, Notification, RunState, Status};
use crate::boot::Boot;
use crate::config::VmConfig;
use crate::kvm::KvmVm;
use crate::memory::backing::Backing;
use crate::vcpu::Shared;

/// Errors from here on are for people, so their types no longer matter.
pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

pub struct Machine {
    pub config: VmConfig,
    pub shared: Arc<Shared>,
    pub boot: Boot,
    /// The snapshot that RAM is mapped from, if any.
    pub backing: Option<Arc<Backing>>,
    /// The harts that are to hear of a new generation ID, at the next resume.
    pub resume_first: Vec<usize>,
    /// A sweep may hang the guest on purpose, and will then roll it back.
    pub has_checkpoint: bool,
    pub patches: Option<Weak<dyn CodePatches>>,
    /// Hears of each change that clients are told of.
    pub notify: Box<dyn Fn(Notification)>,
    kvm: Kvm,
    irq_chip: Arc<KvmIrqChip>,
    status: Status,
    threads_paused: bool,
    /// The time at which the guest's clock is to go on.
    paused_at: Option<u64>,
}

/// A debugger's changes to guest code. One debugger at a time may make them.
pub trait CodePatches {
    /// An error that names the debugger.
    fn in_use(&self) -> Box<dyn std::error::Error>;
    /// Whether guest code is as the guest left it, and will stay so while the VM is paused.
    fn is_resting(&self) -> bool;
    fn remove_all(&self);
}

impl Machine {
    /// KVM's part, which a reset replaces.
    pub fn vm(&self) -> Arc<KvmVm> {
        self.irq_chip.vm()
    }

    pub fn hart_count(&self) -> usize {
        self.shared.vcpus.len()
    }

    /// Has every vCPU tell the SSE model whether it is stopped.
    pub fn sync_hsm(&self) {
        self.shared.on_all(|_| ());
    }

    pub fn code_patches(&self) -> Option<Arc<dyn CodePatches>> {
        self.patches.as_ref()?.upgrade()
    }
}

/// For `map_err`. `what` continues "cannot".
pub fn cannot<E: std::fmt::Display>(what: &'static str) -> impl Fn(E) -> String {
    move |error| format!("cannot {what}: {error}")
}
