//! Stands for the installer where the build is not for RISC-V, and has no programs to install.

use crate::kvm::Error;

pub fn install() -> Result<&'static str, Error> {
    Err(Error::NotRiscV)
}

pub use self::install as remove;

pub fn status() -> Result<(&'static str, bool), Error> {
    Err(Error::NotRiscV)
}
