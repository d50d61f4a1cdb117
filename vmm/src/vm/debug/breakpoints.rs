//! The patches in guest memory, and who may make them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::Error;
use crate::instruction::Instruction;
use crate::paging::AddressSpace;
use crate::sync::lock;

/// Two bytes fit every instruction, and are stored at once under a running hart's feet.
const PATCH: u16 = Instruction::SHORT_EBREAK;
/// Linux's number for `riscv_flush_icache`, which the libc crate lacks.
pub const SYS_RISCV_FLUSH_ICACHE: libc::c_long = 259;

#[derive(Debug, Default)]
struct State {
    /// What each patch replaced, by physical address.
    originals: BTreeMap<u64, u16>,
    /// Counts the changes to `originals`.
    version: u64,
    /// News from before the harts were last gathered is stale.
    epoch: u64,
    /// Who has the session.
    owner: Option<&'static str>,
    /// The session has left the guest as it is, and will say so before it touches it again.
    resting: bool,
}

#[derive(Debug)]
pub struct Breakpoints {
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
    /// There is no `ebreak` in this version of the patches: it has probably just been lifted.
    Gone {
        version: u64,
    },
}

impl Breakpoints {
    pub fn new(memory: GuestMemoryMmap) -> Self {
        Self {
            memory,
            state: Mutex::default(),
        }
    }

    /// For those who copy guest memory, and must not take a patch along.
    pub fn check_absent(&self) -> Result<(), Error> {
        let state = lock(&self.state);
        let owner = state.owner.filter(|_| !state.resting);
        owner.map_or(Ok(()), |owner| Err(Error::InUse(owner)))
    }

    pub(super) fn take(&self, owner: &'static str) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if let Some(other) = state.owner {
            return Err(Error::InUse(other));
        }
        (state.owner, state.resting) = (Some(owner), false);
        Ok(())
    }

    pub(super) fn give_back(&self) {
        self.lift_all();
        lock(&self.state).owner = None;
    }

    pub(super) fn rest(&self) {
        self.lift_all();
        lock(&self.state).resting = true;
    }

    pub(super) fn wake(&self) {
        lock(&self.state).resting = false;
    }

    pub fn epoch(&self) -> u64 {
        lock(&self.state).epoch
    }

    pub(super) fn new_epoch(&self) {
        lock(&self.state).epoch += 1;
    }

    /// Makes these physical addresses the patched ones.
    pub(super) fn set(&self, wanted: &BTreeSet<u64>) {
        self.change(|originals| {
            let unwanted = originals.extract_if(.., |address, _| !wanted.contains(address));
            unwanted.for_each(|(address, original)| self.restore(address, original));
            for &address in wanted {
                if !originals.contains_key(&address)
                    && let Some(original) = self.load(address)
                {
                    originals.insert(address, original);
                    self.store(address, PATCH);
                }
            }
        });
    }

    pub(super) fn lift(&self, address: u64) {
        self.change(|originals| {
            if let Some(original) = originals.remove(&address) {
                self.restore(address, original);
            }
        });
    }

    pub fn lift_all(&self) {
        if !lock(&self.state).originals.is_empty() {
            self.set(&BTreeSet::new());
        }
    }

    pub fn cause(&self, space: &AddressSpace, pc: u64) -> Cause {
        let state = lock(&self.state);
        let (epoch, version) = (state.epoch, state.version);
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
        flush_instruction_caches();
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

/// Has every host CPU that runs one of our threads, in the guest or not, see our stores to code.
pub fn flush_instruction_caches() {
    // SAFETY: the call touches no memory. It ignores the range, and cannot fail with no flags.
    unsafe { libc::syscall(SYS_RISCV_FLUSH_ICACHE, 0_usize, 0_usize, 0_usize) };
}
