//! Breakpoints, as patches in guest memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::arch::instruction::Instruction;
use crate::arch::paging::AddressSpace;
use crate::machine::CodePatches;
use crate::sys::flush_icache;
use crate::sys::sync::lock;

/// Two bytes fit every instruction, and are stored at once under a running hart's feet.
const PATCH: u16 = Instruction::SHORT_EBREAK;

/// Events from before the vCPUs were last stopped are stale, as are those of an earlier session.
static EPOCH: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Default)]
struct State {
    /// What each patch replaced, by physical address.
    originals: BTreeMap<u64, u16>,
    /// Counts the changes to `originals`.
    version: u64,
    /// The session has left the guest as it is, and will say so before it touches it again.
    resting: bool,
}

#[derive(Debug)]
pub struct Breakpoints {
    /// What those who are turned away meanwhile are told to wait for.
    owner: &'static str,
    memory: GuestMemoryMmap,
    state: Mutex<State>,
}

/// Why a hart took a breakpoint exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Patch {
        physical: u64,
        epoch: u64,
    },
    Guest,
    /// There is no `ebreak` in this version of the patches: it has probably just been removed.
    Gone {
        version: u64,
    },
}

pub fn epoch() -> u64 {
    EPOCH.load(Ordering::SeqCst)
}

pub fn new_epoch() {
    EPOCH.fetch_add(1, Ordering::SeqCst);
}

impl CodePatches for Breakpoints {
    fn in_use(&self) -> Box<dyn std::error::Error> {
        format!(
            "{} is using breakpoints in the guest; try again when it has finished",
            self.owner
        )
        .into()
    }

    fn is_resting(&self) -> bool {
        lock(&self.state).resting
    }

    fn remove_all(&self) {
        if !lock(&self.state).originals.is_empty() {
            self.set([]);
        }
    }
}

impl Breakpoints {
    pub fn new(owner: &'static str, memory: GuestMemoryMmap) -> Self {
        Self {
            owner,
            memory,
            state: Mutex::default(),
        }
    }

    /// Snapshots are allowed while it rests. There must be no breakpoint then.
    pub fn set_resting(&self, resting: bool) {
        lock(&self.state).resting = resting;
    }

    /// Makes these physical addresses the patched ones.
    pub fn set(&self, wanted: impl IntoIterator<Item = u64>) {
        let wanted = BTreeSet::from_iter(wanted);
        self.change(|originals| {
            let unwanted = originals.extract_if(.., |address, _| !wanted.contains(address));
            unwanted.for_each(|(address, original)| self.restore(address, original));
            for address in wanted {
                if !originals.contains_key(&address)
                    && let Some(original) = self.load(address)
                {
                    originals.insert(address, original);
                    self.store(address, PATCH);
                }
            }
        });
    }

    pub fn remove(&self, address: u64) {
        self.change(|originals| {
            if let Some(original) = originals.remove(&address) {
                self.restore(address, original);
            }
        });
    }

    pub fn cause(&self, space: &AddressSpace, pc: u64) -> Cause {
        let state = lock(&self.state);
        let (epoch, version) = (epoch(), state.version);
        match (space.translate(pc), Instruction::fetch(space, pc)) {
            (Ok(physical), _) if state.originals.contains_key(&physical) => {
                Cause::Patch { physical, epoch }
            }
            (_, Ok(instruction)) if instruction.is_ebreak() => Cause::Guest,
            _ => Cause::Gone { version },
        }
    }

    fn change(&self, edit: impl FnOnce(&mut BTreeMap<u64, u16>)) {
        let mut state = lock(&self.state);
        edit(&mut state.originals);
        state.version += 1;
        flush_icache();
    }

    /// A guest that has since rewritten the instruction keeps its own version.
    fn restore(&self, address: u64, original: u16) {
        if self.load(address) == Some(PATCH) {
            self.store(address, original);
        }
    }

    fn load(&self, address: u64) -> Option<u16> {
        let loaded = self.memory.load(GuestAddress(address), Ordering::SeqCst);
        loaded.ok()
    }

    fn store(&self, address: u64, half: u16) {
        // It has just been loaded, so it is aligned RAM.
        let _ = (self.memory).store(half, GuestAddress(address), Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDI: u16 = 0x0505;

    fn over_code() -> Breakpoints {
        let memory = GuestMemoryMmap::from_ranges(&[(GuestAddress(0), 4096)]).unwrap();
        memory
            .write_obj([ADDI, ADDI, PATCH], GuestAddress(0))
            .unwrap();
        Breakpoints::new("a test", memory)
    }

    #[test]
    fn code_is_put_back_unless_the_guest_has_rewritten_it() {
        let breakpoints = over_code();
        let code = || [0, 2].map(|address| breakpoints.load(address).unwrap());
        breakpoints.set([0, 1 << 20]);
        breakpoints.set([0, 2]);
        assert_eq!(code(), [PATCH, PATCH]);
        breakpoints.store(2, 1);
        breakpoints.remove_all();
        assert_eq!(code(), [ADDI, 1]);
    }

    #[test]
    fn our_breakpoints_are_told_from_the_guests_and_from_removed_ones() {
        let breakpoints = over_code();
        let cause = |pc| breakpoints.cause(&AddressSpace::new(&breakpoints.memory, 0), pc);
        breakpoints.set([0, 2]);
        breakpoints.remove(2);
        assert!(matches!(cause(0), Cause::Patch { physical: 0, .. }));
        assert_eq!(
            [cause(2), cause(4)],
            [Cause::Gone { version: 2 }, Cause::Guest]
        );
    }
}
