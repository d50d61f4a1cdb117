//! The bridge: BPF programs that bring a guest's standard SSE calls to us from a stock KVM, which
//! would answer them itself. Root installs them once; any VM then holds a [`Lease`] and talks to
//! them through a [`Mailbox`].

mod install;
mod lease;
mod mailbox;
mod settings;

pub use install::{Error, status};
pub use lease::Lease;
pub use mailbox::{Mailbox, Mirror};

use crate::options::BridgeAction;

/// `hartbreak bridge`: what to tell the user, and whether all is as they wish.
pub fn manage(action: BridgeAction) -> Result<(String, bool), Error> {
    let (text, well) = match action {
        BridgeAction::Install => (install::install()?, true),
        BridgeAction::Status => status(),
        BridgeAction::Remove => (install::remove()?, true),
    };
    Ok((text.into(), well))
}

/// Comes with each of the guest's calls, and makes `KVM_RUN` return.
pub const CALL_SIGNAL: i32 = libc::SIGURG;
/// Comes when KVM resets a started hart. Any other kick is the same signal.
pub const KICK_SIGNAL: i32 = libc::SIGUSR1;
/// Comes when a counter of KVM's own PMU overflows.
pub const OVERFLOW_SIGNAL: i32 = libc::SIGVTALRM;

/// Marks a `KVM_RUN` as ours. It is a hash (FNV-1a) of the programs' source, so a VMM never talks
/// to another version of them.
const KEY: u64 = {
    let source = include_bytes!("hooks.bpf.c");
    let (mut hash, mut index) = (0xcbf2_9ce4_8422_2325_u64, 0);
    while index < source.len() {
        hash = (hash ^ source[index] as u64).wrapping_mul(0x100_0000_01b3);
        index += 1;
    }
    hash
};
