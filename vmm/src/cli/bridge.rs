//! `hartbreak bridge`

use super::Result;

#[derive(Clone, Copy, Debug, clap::Subcommand)]
pub enum BridgeAction {
    /// Load the bridge into the kernel, until it is removed or the host restarts (as root)
    Install,
    /// Say whether it is installed; the exit status is 0 if it is
    Status,
    /// Take it out again, unless a VM is using it (as root)
    Remove,
}

impl BridgeAction {
    /// What to tell the user, and whether all is as they wish.
    pub fn run(self) -> Result<(String, bool)> {
        let (text, well) = match self {
            Self::Install => (crate::kvm::bridge::install()?, true),
            Self::Status => crate::kvm::bridge::status()?,
            Self::Remove => (crate::kvm::bridge::remove()?, true),
        };
        Ok((text.into(), well))
    }
}
