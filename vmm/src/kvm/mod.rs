//! KVM on RISC-V, as far as we use it. Nothing here knows of SSE's logic, devices, snapshots or QMP.

mod abi;
mod aia;
pub mod bridge;
mod coalesced_mmio;
pub mod extensions;
mod ioctls;
mod pin;
mod registers;
mod release;
mod reset_marker;
mod state;
mod stats;
pub mod transport;
mod vcpu;
mod vm;

use std::io;

pub use self::aia::Aia;
pub use self::coalesced_mmio::CoalescedMmio;
pub use self::ioctls::KVM_SET_ONE_REG;
pub use self::registers::RegId;
pub use self::reset_marker::ResetMarker;
pub use self::state::AiaState;
pub use self::vcpu::{Exit, KvmVcpu, MmioAccess, SbiCall};
pub use self::vm::KvmVm;
use kvm_bindings::KVM_API_VERSION;
use kvm_ioctls::Kvm;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "this command needs a RISC-V host with /dev/kvm, and this is {}; `cargo xtask host` gives an emulated one",
        std::env::consts::ARCH
    )]
    NotRiscV,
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
pub trait Context<T> {
    /// `what` continues "KVM could not".
    fn context(self, what: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: &'static str) -> Result<T, Error> {
        self.map_err(|error| Error::Call(what, error.into()))
    }
}

pub fn open() -> Result<Kvm, Error> {
    if !cfg!(target_arch = "riscv64") {
        return Err(Error::NotRiscV);
    }
    match Kvm::new() {
        Ok(kvm) if kvm.get_api_version() != KVM_API_VERSION.cast_signed() => Err(Error::Foreign),
        Err(error) if error.errno() == libc::ENOENT => Err(Error::Missing),
        Err(error) if matches!(error.errno(), libc::EACCES | libc::EPERM) => Err(Error::Forbidden),
        opened => opened.context("be opened"),
    }
}
