//! KVM on RISC-V, as far as we use it. Nothing here knows of SSE or of our devices.

mod acks;
mod aia;
pub mod extensions;
mod ioctls;
mod pin;
mod reg;
pub mod release;
mod state;
mod stats;
mod vcpu;

use std::io;

use kvm_bindings::{KVM_API_VERSION, kvm_userspace_memory_region};
use kvm_ioctls::{Kvm, VmFd};

pub use acks::Acks;
pub use aia::Aia;
pub use ioctls::KVM_SET_ONE_REG;
pub use reg::RegId;
pub use vcpu::{Access, Exit, ExternalInterrupt, ImmediateExit, SbiExit, Vcpu};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("/dev/kvm does not exist; load the kvm module (it needs a CPU with the H extension)")]
    Missing,
    #[error(
        "no permission to open /dev/kvm; join the group that owns it, usually kvm, and log in again"
    )]
    Forbidden,
    #[error("/dev/kvm does not speak version 12 of KVM's API; check that it is KVM's device")]
    Foreign,
    #[error(
        "on a host without AIA, several harts need Linux 6.8 or later; upgrade it, or use --cpus 1"
    )]
    TooOld,
    #[error("KVM could not {0}: {1}")]
    Call(&'static str, io::Error),
    #[error("{name} cannot be disabled: {why}")]
    CannotDisable { name: String, why: &'static str },
}

/// Says what a failed call to KVM was for.
pub trait Doing<T> {
    /// `what` continues "KVM could not".
    fn doing(self, what: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::Call(what, error.into()))
    }
}

pub fn open() -> Result<Kvm, Error> {
    match Kvm::new() {
        Ok(kvm) if kvm.get_api_version() != KVM_API_VERSION.cast_signed() => Err(Error::Foreign),
        Err(error) if error.errno() == libc::ENOENT => Err(Error::Missing),
        Err(error) if matches!(error.errno(), libc::EACCES | libc::EPERM) => Err(Error::Forbidden),
        opened => opened.doing("be opened"),
    }
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    loop {
        match kvm.create_vm() {
            // Any signal interrupts it, even one that only stops the process.
            Err(error) if error.errno() == libc::EINTR => {}
            created => return created.doing("create a VM"),
        }
    }
}

/// Shows `bytes` of our memory at `host` to the guest at `guest`.
///
/// # Safety
/// The memory must stay mapped while the VM lives, and the guest may write it at any time.
pub unsafe fn map_memory(
    vm: &VmFd,
    slot: u32,
    guest: u64,
    host: *mut u8,
    bytes: u64,
) -> Result<(), Error> {
    let region = kvm_userspace_memory_region {
        slot,
        flags: 0,
        guest_phys_addr: guest,
        memory_size: bytes,
        userspace_addr: host as u64,
    };
    // SAFETY: the caller vouches for the memory.
    unsafe { vm.set_user_memory_region(region) }.doing("map that much guest memory")
}
