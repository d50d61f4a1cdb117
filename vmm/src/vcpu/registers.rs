//! A vCPU's registers, through the cache and the transport.

use vsbi::platform::Reg;

use super::register_cache::{RegisterCache, Unfinished};
use crate::kvm::bridge::Bridge;
use crate::kvm::transport::{HOT_REGISTERS, Plain, Transport, Wanted};
use crate::kvm::{self, Exit, KvmVcpu, SbiCall};

/// In [`HOT_REGISTERS`]. `a1` follows.
const A0: usize = 6;

/// Owns the vCPU, so that nothing reaches KVM's copy of a register behind the cache's back.
pub struct Registers {
    vcpu: KvmVcpu,
    transport: Box<dyn Transport>,
    cache: RegisterCache,
    /// The model's reads cannot fail, so a failure waits here and keeps the guest from running.
    failure: Option<kvm::Error>,
}

impl Registers {
    /// Call it on the vCPU's thread.
    pub(super) fn new(vcpu: KvmVcpu, bridge: Option<&Bridge>) -> Self {
        vcpu.make_current();
        let transport = bridge.map_or_else(|| Box::new(Plain) as _, Bridge::transport);
        Self {
            vcpu,
            transport,
            cache: RegisterCache::default(),
            failure: None,
        }
    }

    /// For state that is not cached.
    pub fn vcpu(&self) -> &KvmVcpu {
        &self.vcpu
    }

    pub(super) fn vcpu_mut(&mut self) -> &mut KvmVcpu {
        &mut self.vcpu
    }

    /// The vCPU with nothing cached and nothing unfinished, for access to any of its state.
    pub fn sync_regs(&mut self) -> Result<&mut KvmVcpu, kvm::Error> {
        self.failure.take().map_or(Ok(()), Err)?;
        let cache = std::mem::take(&mut self.cache);
        cache.dirty.write_to(&self.vcpu)?;
        if cache.unfinished != Unfinished::Nothing {
            self.vcpu.finish_instruction()?;
        }
        Ok(&mut self.vcpu)
    }

    /// Leaves the hart before the instruction of an [`Exit::Csr`].
    pub(super) fn refuse_csr(&mut self) {
        self.vcpu.refuse_csr();
        self.cache.unfinished = Unfinished::Nothing;
    }

    /// Makes it safe to send the hart elsewhere.
    pub(super) fn make_redirectable(&mut self) -> Result<(), kvm::Error> {
        if self.cache.unfinished == Unfinished::Access {
            self.sync_regs()?;
        }
        Ok(())
    }

    pub(super) fn run(&mut self, wanted: Wanted) -> Result<Exit, kvm::Error> {
        if self.failure.is_some() {
            self.sync_regs()?;
        }
        let RegisterCache {
            known,
            dirty,
            unfinished,
        } = &mut self.cache;
        known.clear();
        let exit = self.transport.run(&mut self.vcpu, dirty, known, wanted);
        dirty.clear();
        *unfinished = match exit {
            Ok(Exit::Sbi) => Unfinished::SbiCall,
            Ok(Exit::Mmio | Exit::Csr) => Unfinished::Access,
            _ => Unfinished::Nothing,
        };
        exit
    }

    /// The call that the last run ended with. It tells three registers.
    pub(super) fn sbi_call(&mut self, bridged: bool) -> SbiCall {
        let exit = match bridged {
            true => self.transport.bridged_call(&self.vcpu),
            false => *self.vcpu.sbi_call(),
        };
        // An `ecall` from user mode goes to the guest's kernel, never to KVM.
        self.cache.known.insert(Reg::Mode as usize, 1);
        self.cache
            .known
            .insert(Reg::A6 as usize, exit.call.function);
        self.cache.known.insert(Reg::A7 as usize, exit.extension);
        exit
    }

    /// Gives the last exit's call its `a0` and `a1`. `kvms` are those of a call that KVM finished.
    pub(super) fn answer_sbi(&mut self, ours: [u64; 2], kvms: [u64; 2]) {
        if self.cache.unfinished == Unfinished::SbiCall {
            return self.vcpu.answer_sbi(ours);
        }
        for index in (0..2).filter(|&index| ours[index] != kvms[index]) {
            self.cache.dirty.insert(A0 + index, ours[index]);
        }
    }
}

impl vsbi::platform::Registers for Registers {
    fn get(&mut self, reg: Reg) -> u64 {
        let mut read = || {
            self.vcpu
                .get(HOT_REGISTERS[reg as usize])
                .map_err(|error| self.failure = Some(error))
        };
        self.cache.get(reg as usize, || read().unwrap_or(0))
    }

    fn set(&mut self, reg: Reg, value: u64) {
        self.cache.set(reg as usize, value);
    }
}
